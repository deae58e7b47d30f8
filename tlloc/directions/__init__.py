"""Finds the directions along which a model stores a variable."""
