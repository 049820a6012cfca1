"""`crosscard bench`: times each sync path between real processes, beside its baselines."""
