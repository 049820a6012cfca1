"""Runs the `crosscard` command in this process, which spares each run the import of torch."""

import contextlib
import io
from typing import NamedTuple
from unittest import mock

import pytest

from crosscard import cli


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def crosscard(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.argv", ["crosscard", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        cli.main()
    return Ended(ended.value.code, out.getvalue(), err.getvalue())
