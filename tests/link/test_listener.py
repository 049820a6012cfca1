"""The sender's socket file, when something else tidies it away."""

import os
import shutil
import stat

import pytest

from crosscard import Sender, UsageError
from tests.sync.pairs import Pair, assert_same, model


def test_a_deleted_socket_file_is_bound_again(address):
    held = model(seed=50)
    with Pair(address, held) as pair:
        os.unlink(address)
        pair.sync(model())
        os.unlink(address)
        pair.sync(model())  # with no receiver missing, for one that may join
        assert stat.S_IMODE(os.stat(address).st_mode) == 0o600
    assert_same(model(), held)
    assert not os.path.exists(address)


def test_a_deleted_folder_matters_only_once_a_receiver_is_needed(address):
    with Pair(address, model()) as pair:
        pair.sync(model())
        shutil.rmtree(os.path.dirname(address))
        pair.sync(model())
        pair.sender.disconnect()
        with pytest.raises(UsageError, match=r"socket file was deleted.*Create its folder"):
            pair.sender.send(model())
        os.mkdir(os.path.dirname(address))
        assert pair.sync(model()).version == 3


def test_an_address_that_another_sender_took_stays_with_it(address):
    with Sender(address, timeout=2) as first:
        os.unlink(address)
        with Pair(address, model()) as pair:
            with pytest.raises(UsageError, match=r"deleted or replaced.*Another sender"):
                first.send(model())
            first.close()
            assert pair.sync(model()).version == 1
