"""Whether a server runs the trainer's policy, which equal bytes do not show. docs/policy.md has the method."""
