"""`crosscard bench --vllm`: the whole sync, through a real server."""
