from types import SimpleNamespace
from unittest import mock

import pytest

from crosscard.protocol import Status

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(("method", "refused"), [("standard", False), ("synthetic", True)])
def test_a_server_that_accepts_drafts_untested_takes_no_sync(method, refused):
    from crosscard.integrations.vllm.front_end import VLLMFrontEnd

    client = mock.Mock(**{"vllm_config.speculative_config": SimpleNamespace(rejection_sample_method=method)})
    with mock.patch("crosscard.integrations.patching.refusal", return_value=None):
        assert bool(VLLMFrontEnd(client, "any").describe(Status()).refusal) == refused
