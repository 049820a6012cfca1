"""Adapters that put the sync into vLLM, TRL and Ray."""
