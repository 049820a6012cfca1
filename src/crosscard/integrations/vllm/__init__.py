"""The vLLM plugin. vLLM calls `register` in each of its processes."""

from importlib.util import find_spec

BACKEND = "crosscard"


def register() -> None:
    from crosscard.integrations.vllm.patches import (
        adapter,
        core,
        device_offset,
        drain,
        probe_alone,
        routes,
        rpc_guard,
        stamps,
        worker_calls,  # noqa: F401 (for its rows: a worker applies them)
        worker_mask,
    )

    device_offset.install()
    worker_mask.install()
    rpc_guard.install()
    for patch in (
        *(drain.DRAIN, core.COMMIT, core.RESUME_GUARD, core.FRONT_END, routes.ROUTES),
        *(adapter.NAME, adapter.POLICY, adapter.SLOT, probe_alone.PROBE_ALONE, stamps.ENGINE, stamps.FRONT_END),
    ):
        patch.apply()
    register_backend()


def register_backend() -> None:
    """Name the backend to whichever of its factories this vLLM has. Nothing is imported until one is chosen."""
    if find_spec("vllm.distributed.weight_transfer") is None:
        return
    from vllm.distributed.weight_transfer import factory

    for name, module, engine in (
        ("WeightTransferEngineFactory", "backend", "CrosscardEngine"),
        ("WeightTransferTrainerFactory", "trainer_engine", "CrosscardTrainerEngine"),
    ):
        registry = getattr(factory, name, None)
        if registry is not None and BACKEND not in registry._registry:
            registry.register_engine(BACKEND, f"{__name__}.{module}", engine)
