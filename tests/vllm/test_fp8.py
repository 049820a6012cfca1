"""A real server at tensor parallel 2 that quantises to fp8, with the kernels of `fp8.py`."""

from itertools import islice

import pytest

from crosscard import VLLMSync
from tests.vllm import fp8, models
from tests.vllm.serving import BACKEND, Served

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]


@pytest.mark.wide
def test_deltas_of_codes_equal_a_fresh_load(tmp_path):
    path, trained = models.save_tiny("qwen", tmp_path / "model", num_key_value_heads=1), tmp_path / "trained"
    flags = *BACKEND, *fp8.FLAGS, "--dtype", "float16", "--skip-tokenizer-init", "--tensor-parallel-size", "2"
    model = models.load(path)
    with Served(path, tmp_path, *flags, address=tmp_path / "sync") as server:
        with VLLMSync(server.url, address=server.address, delta=True) as sync:
            reports = [sync.send(model) for _ in islice(models.training_steps(model, 1e-3), 6)]
        assert [each.mode for each in reports] == 2 * ["dense"] + 4 * ["delta"]
        assert {(each.verified, each.repaired, *each.fallback) for each in reports[1:]} == {("weights", ())}
        model.save_pretrained(trained)
        assert not any(server.rpc("differences_from", str(trained)))
        assert all(server.rpc("differences_from", path))
