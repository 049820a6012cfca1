"""Connections between a trainer and its servers: addresses, the handshake, typed messages and deadlines."""
