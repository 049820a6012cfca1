"""A sync into vLLM engines in Ray actors, as RL frameworks keep them. Ray carries the calls, and no weights."""
