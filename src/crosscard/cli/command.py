"""What every command does with its arguments."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from crosscard.errors import UsageError


class Command(TyperCommand):
    """Refuses a second value for an option that takes one, which would silently replace the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise UsageError(f"{option.opts[0]} is given {count} times, and takes one value. Give it once.")
        return super().parse_args(ctx, args)
