"""What holds for the options of every command."""

import pytest
from typer.main import get_command

from crosscard.cli import app
from tests.commands import crosscard

SINGLE = [
    pytest.param(name, [option.opts[0], *"1" * option.nargs], id=f"{name} {option.opts[0]}")
    for name, command in get_command(app).commands.items()
    for option in command.params
    if option.param_type_name == "option" and not (option.multiple or option.is_flag)
]


@pytest.mark.parametrize(("command", "option"), SINGLE)
def test_a_second_value_never_replaces_the_first(command, option):
    ended = crosscard(command, *option, *option)
    assert (ended.status, ended.out) == (2, "")
    assert f"{option[0]} is given 2 times" in ended.err


def test_a_switch_may_be_repeated():
    assert crosscard("run", "--device=cpu", "--trainer=t", "--dry-run", "--dry-run").status == 0
