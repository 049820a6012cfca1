"""A server's client that takes PEFT models, and sends the adapter alone or merged into the base."""

import logging

import torch

from crosscard.errors import UsageError
from crosscard.integrations.peft.adapter import Adapter, NotAnAdapter, has_adapters, quantisation_noise
from crosscard.serving.adapter import AdapterRoom
from crosscard.serving.client import ServerSync
from crosscard.serving.policy.check import on_rank_zero
from crosscard.serving.policy.names import unwrapped
from crosscard.serving.replicas import Control
from crosscard.sync.format.manifest import parse_dtype
from crosscard.sync.sender.source import Weights
from crosscard.text import printable

logger = logging.getLogger("crosscard")


class LoraSync(ServerSync[Control]):
    """A `ServerSync` that follows `lora`. Unless a subclass gives `_room`, it merges."""

    _adapter: Adapter | None = None
    _merged: tuple[torch.nn.Module, Weights] | None = None
    _dtype = torch.float32

    def close(self) -> None:
        self._adapter = self._merged = None
        super().close()

    def _room(self, server: Control) -> AdapterRoom | None:
        """What an inspected server says of its room for an adapter, if it has any."""
        return None

    def _sends_adapter_of(self, model: torch.nn.Module) -> bool:
        return self._takes(unwrapped(model)) and self._adapter is not None

    def _as_sent(self, weights: Weights) -> Weights:
        if isinstance(weights, torch.nn.Module) and self._takes(model := unwrapped(weights)):
            if self._adapter is not None:
                return self._adapter.tensors(self._dtype)
            self._merged = self._merged or (model, _merge(model))
            return super()._as_sent(self._merged[1])
        self._adapter = self._merged = None
        return super()._as_sent(weights)

    def _takes(self, model: torch.nn.Module) -> bool:
        """Whether `model` is PEFT's. If so, `_adapter` is its adapter, or None where that is to be merged."""
        last = self._adapter
        if (last and last.model is model and last.is_current()) or (self._merged and self._merged[0] is model):
            return True
        if not has_adapters(model):
            return False
        self._adapter, self._merged = self._choose(model), None
        if last is None or last.model is not model:  # its base may be another
            self._policy.check_next()
        self._policy.base_noise = quantisation_noise(model)
        return True

    def _choose(self, model: torch.nn.Module) -> Adapter | None:
        if self._lora == "merge" or not on_rank_zero(model, self._have_room):
            return None
        try:
            return Adapter(model, self._policy.names.name_of)
        except NotAnAdapter as obstacle:
            why = printable(str(obstacle))
            if self._lora == "adapter":
                raise UsageError(f"The adapter cannot be sent alone: {why}. Pass lora='merge'.") from None
            logger.warning("The adapter is merged into the weights, as it cannot be sent alone: %s.", why)
            return None

    def _have_room(self) -> bool:
        self.wait_for_servers()
        servers = self._replicas.present.values()
        if self._sender and not self._policy.adapter and all(map(self._room, servers)):
            for server in servers:  # for what the last sync did to its base
                server.inspect(self._pause)
        rooms = {server.url: self._room(server) for server in servers}
        lacking = [url for url, room in rooms.items() if room is None]
        if lacking and self._lora == "adapter":
            raise UsageError(
                f"lora is 'adapter', and the server at {lacking[0]} takes none. Start vLLM with --enable-lora, as "
                "`crosscard run --lora` does, or pass lora='merge'."
            )
        dtypes = {room.dtype for room in rooms.values() if room}
        self._dtype = parse_dtype(dtypes.pop()) if len(dtypes) == 1 else torch.float32
        merged = None if lacking else next((url for url, room in rooms.items() if room and room.base_is_merged), None)
        if merged:
            logger.warning(
                "An earlier sync merged an adapter into the base of the server at %s, so %s. To undo that, restart it "
                "or send the base model.",
                merged,
                "this one is merged too" if self._lora == "auto" else "it adds this one on top of that",
            )
        return not lacking and not (merged and self._lora == "auto")


def _merge(model: torch.nn.Module) -> Weights:
    from crosscard.integrations.peft.merged import MergedWeights  # which imports PEFT

    return MergedWeights(model)
