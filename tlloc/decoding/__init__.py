"""Reads a run without editing it: raw activations, the logit lens and direct effects."""
