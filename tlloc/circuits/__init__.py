"""Circuits: how heads and MLPs connect."""
