"""Stimuli: minimal pairs, the files and benchmarks they come from, and templates that make them."""
