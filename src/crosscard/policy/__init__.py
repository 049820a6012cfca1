"""What both sides say of a policy, so that it can be compared: its settings, its base and its adapter."""
