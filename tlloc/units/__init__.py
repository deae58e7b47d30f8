"""Units: where they are, which model they belong to, and sets of them."""
