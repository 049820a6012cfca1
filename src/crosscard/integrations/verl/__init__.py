"""verl's checkpoint engine `crosscard`, which writes straight into the vLLM workers of its standalone replicas."""

BACKEND = "crosscard"
