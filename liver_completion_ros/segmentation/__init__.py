"""Which points of a frame may be the liver."""
