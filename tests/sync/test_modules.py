"""The quick walks of a Module give what torch's own do."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from crosscard.sync.modules import plain_state_of, state_of


class Renames(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[f"{prefix}other"] = self.weight


class HasMore(nn.Linear):
    def get_extra_state(self):
        return self.weight


def with_a_hook(layer):
    layer.register_state_dict_pre_hook(lambda module, *_: module.register_buffer("late", module.weight))
    return layer


def with_a_method(layer):
    layer.state_dict = lambda destination, prefix, keep_vars: destination.update({f"{prefix}own": layer.bias})
    return layer


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(2, 2, bias=False),
        lambda: nn.BatchNorm1d(2, track_running_stats=False),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: checkpoint_wrapper(nn.Linear(2, 2)),
        lambda: torch.jit.script(nn.Linear(2, 2)),
        lambda: Renames(2, 2),
        lambda: HasMore(2, 2),
        lambda: with_a_hook(nn.Linear(2, 2)),
        lambda: with_a_method(nn.Linear(2, 2)),
    ],
)
def test_the_walk_agrees_with_torchs(make):
    shared = nn.BatchNorm1d(2)
    shared.register_buffer("passing", torch.ones(1), persistent=False)
    model = nn.Sequential(shared, nn.ModuleDict({"odd": make(), "absent": None}), shared)
    state, expected = state_of(model), model.state_dict(keep_vars=True)
    assert list(state) == list(expected)
    assert all(state[name].data_ptr() == expected[name].data_ptr() for name in state)


def test_the_walk_gives_up_at_a_layer_of_a_kind_that_is_named():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)))
    assert list(plain_state_of(model, unless=(nn.Conv1d,))) == list(model.state_dict())
    assert plain_state_of(model, unless=(nn.Conv1d, nn.modules.batchnorm._BatchNorm)) is None
