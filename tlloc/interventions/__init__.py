"""Which units matter, and where: ablating, steering and patching."""
