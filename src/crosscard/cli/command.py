"""What every command does with its arguments."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperCommand

from crosscard.errors import CrosscardError, UsageError


class Command(TyperCommand):
    """No error shows a secret that was typed, and no option's second value silently replaces its first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["typed"] = list(args)
        with _hiding_secrets(ctx):
            ctx.meta["typed"] = self.completed(ctx, args)
            return super().parse_args(ctx, list(ctx.meta["typed"]))

    def completed(self, ctx: Any, args: list[str]) -> list[str]:
        """The arguments to parse, once they have been checked."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise UsageError(f"{option.opts[0]} is given {count} times, and takes one value. Give it once.")
        return args

    def invoke(self, ctx: Any) -> Any:
        with _hiding_secrets(ctx):
            return super().invoke(ctx)


@contextmanager
def _hiding_secrets(ctx: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, CrosscardError) or hasattr(error, "message"):  # which the parser's errors print
            from crosscard.placement.keys import secrets_of

            typed, read = ctx.meta["typed"], (each for value in ctx.params.values() for each in _texts(value))
            secrets = secrets_of([shlex.join(typed), *typed, *read], os.environ)
            error.args = (secrets.hide(str(error.args[0] if error.args else "")),)
            error.message = secrets.hide(getattr(error, "message", ""))
        raise


def _texts(value: object) -> list[str]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, str)]
