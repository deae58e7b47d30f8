"""A model as a graph of heads and MLPs: patching its edges, and estimating their effects."""
