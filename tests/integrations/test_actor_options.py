import sys
from collections import UserList

import pytest

from crosscard import UsageError
from crosscard.integrations.openrlhf import enable_openrlhf
from crosscard.integrations.vllm.actors.options import Options


def test_a_config_librarys_list_is_taken():
    options = Options.parse({"exclude": UserList(["v_head.*"]), "timeout": 5, "delta": False})
    assert (options.exclude, options.timeout, options.delta, options.checksum) == (("v_head.*",), 5.0, False, True)


@pytest.mark.parametrize("given", [{"timeout": 0}, {"delta": "yes"}, {"transport": "rdma"}, {"bucket": 1}])
def test_a_bad_option_is_refused_with_its_name_and_the_choices(given):
    with pytest.raises(UsageError, match=f"{next(iter(given))}.*It takes delta, transport, timeout"):
        Options.parse(given)


def test_enable_openrlhf_refuses_a_bad_option_or_a_missing_package(monkeypatch):
    with pytest.raises(UsageError, match="timeout"):
        enable_openrlhf(timeout=-1)
    monkeypatch.setitem(sys.modules, "openrlhf", None)
    with pytest.raises(UsageError, match="found no OpenRLHF"):
        enable_openrlhf(exclude={"v_head.*"})
