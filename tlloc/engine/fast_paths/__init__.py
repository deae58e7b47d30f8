"""Faster implementations of a model's computations, and their validation."""
