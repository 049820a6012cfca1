"""What a sync into any inference server needs. An integration adds what is particular to its server."""
