"""Tests whether a ranking replicates, and whether a confound explains it."""
