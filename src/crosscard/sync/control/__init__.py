"""How the two sides find, trust and talk to each other, always against a deadline."""
