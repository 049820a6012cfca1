"""A server's model as a sync's target: tracing its loader, proving routes, and reading weights back."""
