"""Worker extensions through which the tests look inside a server's workers."""

import copy
import sys
import threading
from pathlib import Path
from unittest import mock

import torch

from tests.waiting import wait_until


class Probe:
    def differences_from(self, checkpoint):
        """The parameters that differ, in any bit, from those of a new model that vLLM loads from `checkpoint`."""
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import get_model

        config = self.vllm_config
        model_config = copy.copy(config.model_config)
        model_config.model = checkpoint
        layers = mock.patch.object(config.compilation_config, "static_forward_context", {})
        experts = mock.patch.object(config.compilation_config, "static_all_moe_layers", [], create=True)
        with layers, experts, set_current_vllm_config(config):
            fresh = dict(get_model(vllm_config=config, model_config=model_config).named_parameters())
        live = dict(self.get_model().named_parameters())
        assert live.keys() == fresh.keys()
        return [name for name in live if not torch.equal(_bits(live[name]), _bits(fresh[name]))]

    def captured_graphs(self):
        from vllm.compilation.counter import compilation_counter

        return {"graphs": compilation_counter.num_cudagraph_captured}

    def kernels_tried(self):
        from crosscard.sync.codec import kernel_fault

        return {"tried": kernel_fault.cache_info().currsize}

    def flip_bit(self, name):
        _bits(self.get_model().get_parameter(name))[0] ^= 1

    def flip_bit_later(self, name, cue):
        """Once the file `cue` is there, and so outside any call, as a fault of the memory would come."""

        def flip():
            wait_until(Path(cue).exists)
            self.flip_bit(name)
            Path(f"{cue}.{self.rank}").touch()

        threading.Thread(target=flip, daemon=True).start()

    def crosscard_modules(self):
        return [name for name in sys.modules if name.startswith("crosscard.")]


def _bits(parameter):
    return parameter.data.flatten().view(torch.uint8)


def __getattr__(name):
    # Made on demand, as importing crosscard's extension is itself a use of it.
    if name != "ProbedExtension":
        raise AttributeError(name)
    from crosscard.integrations.vllm.extension import WorkerExtension

    return type(name, (Probe, WorkerExtension), {})
