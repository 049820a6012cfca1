"""The whole job in small: a trainer and a sampler in two processes, kept equal by a real sync."""
