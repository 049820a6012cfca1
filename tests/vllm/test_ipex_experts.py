"""Experts that IPEX holds transposed, as in Intel's images of vLLM 0.14. IPEX itself needs a card."""

import pytest
import torch

from crosscard.model.target import ModelTarget
from tests.vllm.test_routes import CPU, build, checkpoint, tiny, trained, write  # noqa: F401

pytestmark = pytest.mark.vllm


class Kernel(torch.nn.Module):
    """What IPEX's GatedMLPMOE does with its weights: on the first call, it swaps their data for transposed copies."""

    def __init__(self, w13, w2):
        super().__init__()
        self.w13, self.w2, self.read = w13, w2, None

    def forward(self):
        if self.read is None:
            self.read = [weight.data.transpose(1, 2).contiguous() for weight in (self.w13, self.w2)]
            self.w13.data, self.w2.data = self.read
        return self.read


def run_kernels(model):
    return [weight for module in model.modules() if isinstance(module, Kernel) for weight in module()]


@pytest.mark.parametrize("warmed_up", [True, False])
def test_the_kernel_reads_what_a_fresh_load_gives(warmed_up, tiny, build, tmp_path, monkeypatch):  # noqa: F811
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    from crosscard.integrations.vllm.loaders import InPlaceLoader

    def process(_, layer):
        layer.ipex_fusion = Kernel(layer.w13_weight, layer.w2_weight)

    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", process)
    model, config = build(tiny["moe"])
    if warmed_up:
        run_kernels(model)
    target = ModelTarget(model, CPU, InPlaceLoader(model, config, CPU))
    for path in (trained(tiny["moe"], tmp_path)[1], tiny["moe"]):
        write(target, checkpoint(path))
        read, fresh = run_kernels(model), run_kernels(build(path)[0])
        assert [torch.equal(one, other) for one, other in zip(read, fresh, strict=True)] == [True] * 4
