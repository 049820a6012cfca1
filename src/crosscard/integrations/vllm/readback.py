"""A vLLM worker's part of `crosscard verify`."""

from typing import Any

import msgspec

from crosscard.errors import UsageError
from crosscard.integrations.vllm.loaders import loader_for
from crosscard.integrations.vllm.worker import VLLMReceiver
from crosscard.model.fit import fit
from crosscard.model.readback import gaps, read_back
from crosscard.policy.reading import Reading
from crosscard.sync.format.manifest import parse_manifest


def answer(worker: Any, manifest: str) -> dict[str, Any]:
    """The worker's status, with its readings of the tensors in `manifest`, or with none, of the synced adapter.

    A trainer's connection is left alone.
    """
    receiver = VLLMReceiver.of(worker)
    readings: list[Reading] = []

    def read() -> None:
        target, model = receiver.target, worker.get_model()
        if "weights" in target.asleep:
            raise UsageError(f"The server's weights are asleep. {target.wake_advice}, then ask again.")
        if rows := msgspec.json.decode(manifest):
            loader = loader_for(model, worker.vllm_config, target.device)
            specs = parse_manifest(rows)
            found = fit(model, specs, target.parts, loader.as_created, loader.holds_last_shard, whole=False)
            readings.extend([*read_back(model, found), *gaps(found)])
        elif receiver.adapter:
            readings.extend(receiver.adapter.read_back())

    return receiver.answer(read) | {"readings": msgspec.to_builtins(readings)}
