"""Checkpoints on disk, and the commands that put one on a running server or compare the two."""
