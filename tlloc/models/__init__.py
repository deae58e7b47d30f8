"""Model loading, and one interface to the sites, tokenizer and state of both TransformerLens classes."""
