"""Functional localization: contrasts, rankings and their overlaps."""
