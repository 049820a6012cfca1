"""Probes a host in child processes, and turns what they and logs show into findings."""
