from unittest import mock

import pytest

from crosscard.integrations.trl.saving import Saving


@pytest.mark.parametrize(
    ("generating", "training", "told"),
    [(3, 3, "9.0 s of these 24.0"), (1, 3, "3.0 s of these 16.0"), (3, 1, "3.0 s of these 16.0")],
)
def test_the_shorter_of_the_two_is_saved_at_each_step_but_one(generating, training, told):
    now = 0
    with mock.patch("time.monotonic", lambda: now):
        saving = Saving()
        for _ in range(4):
            with saving.generating():
                now += generating
            now += training
        assert told in str(saving)
