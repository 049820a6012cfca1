"""Puts each role on its cards: `request` reads what the user asked for, `plan` decides, and `launch` supervises."""
