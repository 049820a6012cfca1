"""A worker imports this before it loads its model. From then on, vLLM rounds one layer each time it has loaded it."""

import os

from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from benchmarks.fallback.rounding import VARIABLE, digest, rounded

_process = UnquantizedLinearMethod.process_weights_after_loading


def _round_and_process(method, layer):
    if layer.prefix == os.environ.get(VARIABLE):
        layer.weight.data.copy_(rounded(layer.weight.data))
    _process(method, layer)


UnquantizedLinearMethod.process_weights_after_loading = _round_and_process


class Extension:
    def digest(self, name):
        return {"digest": digest(self.get_model().get_parameter(name).data)}
