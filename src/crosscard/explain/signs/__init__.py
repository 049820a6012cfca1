"""The messages that `explain` knows, in one module for each layer that prints them."""

from crosscard.explain.signs import clues, collectives, kernel, loader, own, runtime, servers, triton
from crosscard.explain.signs.sign import Clue, Sign

__all__ = ["SIGNS", "Clue", "Sign"]

# Where several signs of one finding are seen, the first with a remedy of its own supplies it.
SIGNS = tuple(
    sign for layer in (kernel, loader, runtime, collectives, triton, servers, own, clues) for sign in layer.SIGNS
)
