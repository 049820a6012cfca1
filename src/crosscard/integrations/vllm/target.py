"""A vLLM worker's model, as something that a receiver writes into."""

import logging

from crosscard.serving import target

logger = logging.getLogger("vllm.crosscard")  # under vLLM's logger, so that it reaches the server's log


class VLLMTarget(target.ModelTarget):
    """A model target that speaks in vLLM's terms, and into its log."""

    server = "vLLM"
    wake_advice = "POST /wake_up?tags=weights"
    logger = logger
