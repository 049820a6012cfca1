"""The functions that run inside probe children, perhaps in another environment. Import nothing that it may lack.

Each returns `{"status", "detail"}`: `pass`, or `fail` for a wrong result. Whatever it raises is an `error`.
"""

FIRST_ALLOCATION = 2 << 20
"""What torch's caching allocator first asks a driver for."""
PEER = "the peer card"
STAYED_DENSE = "every sync will be dense, as"


class Unavailable(Exception):
    """The probe does not apply here, and is skipped."""
