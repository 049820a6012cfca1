"""The vLLM plugin. vLLM calls `register` in each of its processes."""

from importlib.util import find_spec

BACKEND = "crosscard"


def register() -> None:
    from crosscard.integrations.vllm.patches import (
        adapter,
        commit,
        device_offset,
        drain,
        resume_guard,
        rpc_guard,
        worker_mask,
    )

    device_offset.install()
    worker_mask.install()
    drain.install()
    resume_guard.install()
    commit.install()
    rpc_guard.install()
    adapter.install()
    register_backend()


def register_backend() -> None:
    """Name the backend to whichever of its factories this vLLM has. Nothing is imported until one is chosen."""
    if find_spec("vllm.distributed.weight_transfer") is None:
        return
    from vllm.distributed.weight_transfer import factory

    for name, module, engine in (
        ("WeightTransferEngineFactory", "engine", "CrosscardEngine"),
        ("WeightTransferTrainerFactory", "trainer_engine", "CrosscardTrainerEngine"),
    ):
        registry = getattr(factory, name, None)
        if registry is not None and BACKEND not in registry._registry:
            registry.register_engine(BACKEND, f"{__name__}.{module}", engine)
