from unittest import mock

import pytest

from crosscard.integrations.trl.asynchronous import WeightTransfer


@pytest.mark.parametrize(("compute_dtype", "warns"), [(None, True), ("float16", True), ("bfloat16", False)])
def test_an_asynchronous_trainer_is_warned_of_a_server_in_another_dtype(compute_dtype, warns, caplog):
    client = mock.Mock(server_url="http://127.0.0.1:1", timeout=60, get_dtype=lambda: "torch.bfloat16")
    info = {"names": ["w"], "dtype_names": ["float32"], "shapes": [[2]]}
    with mock.patch("crosscard.integrations.trl.asynchronous.ServerConnection"):
        WeightTransfer(client, info, compute_dtype=compute_dtype).init_weight_transfer()
    assert (f"computes in {compute_dtype or 'float32'} and the server in bfloat16" in caplog.text) == warns
