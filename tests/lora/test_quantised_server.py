"""An adapter over a server that was started from a quantised checkpoint. A stand-in is its 4-bit kernel."""

import pytest
import torch

from crosscard import MismatchError, VLLMSync
from tests.lora.adapters import TOKENS, adapted, scores
from tests.vllm import architectures, models, quantised, serving

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


def test_gptq_takes_an_adapter_over_its_own_source_and_nothing_else(tmp_path):
    plain = architectures.save("qwen2", tmp_path / "plain")
    flags = [*serving.BACKEND, *quantised.FLAGS, "--enable-lora", "--dtype", "bfloat16", "--skip-tokenizer-init"]
    path = str(quantised.save(plain, tmp_path / "gptq"))
    with (
        serving.Served(path, tmp_path, *flags, address=tmp_path / "sync", **serving.ONE_PROCESS) as server,
        VLLMSync(server.url, address=server.address) as sync,
    ):
        with pytest.raises(MismatchError, match=r"checkpoint is quantised.*lora='adapter'"):
            sync.send(models.load(plain))
        model = adapted(plain, target_modules=["q_proj", "down_proj"], lora_alpha=32)
        assert sync.send(model).repaired == ()
        # Quantising moves the scores as much as the adapter does, so compare what the adapter adds on each side.
        own = models.logprobs(model, TOKENS) - models.logprobs(models.load(plain), TOKENS)
        theirs = scores(server, sync.model_name) - scores(server, "crosscard-base")
        assert 2 * (theirs - own).abs().mean() < own.abs().mean()

        other = adapted(plain, target_modules=["q_proj"])
        weight = other.get_base_model().model.layers[1].mlp.up_proj.weight.data
        weight += weight.std() * torch.randn_like(weight)
        with pytest.raises(MismatchError, match=r"up_proj\.weight' are not those of the same checkpoint"):
            sync.send(other)
