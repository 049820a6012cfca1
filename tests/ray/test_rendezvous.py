import sys

import pytest

from crosscard import UsageError
from crosscard.integrations.ray import Rendezvous


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"crosscard\[ray\]"):
        Rendezvous.here()
