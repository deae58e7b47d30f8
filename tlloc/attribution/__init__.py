"""Estimates the effect of every unit at once, from gradients."""
