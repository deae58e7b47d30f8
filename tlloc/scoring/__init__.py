"""Tokenization and scoring of texts and pairs: tokens, positions, metrics and scores."""
