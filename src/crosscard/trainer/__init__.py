"""The trainer's side of a sync to inference servers, of whatever kind."""
