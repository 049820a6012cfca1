"""How a version is described, laid out, cut into frames and checked."""
