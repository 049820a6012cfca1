"""The side of a sync that runs inside an inference server, of whatever kind."""
