"""The options of `VLLMSync` that a framework's user may set."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from crosscard.errors import UsageError
from crosscard.protocol import MAX_TIMEOUT
from crosscard.text import printable


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """They are checked when they are given, as the first sync may come many minutes later."""

    delta: Literal["auto"] | bool = "auto"
    transport: Literal["auto", "shm", "tls", "gloo", "nccl", "xccl"] | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0, le=MAX_TIMEOUT)] = 60.0
    checksum: bool = True
    exclude: str | tuple[str, ...] | None = None
    check: Literal["warn", "raise"] | None = "raise"

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        # A config library's lists are no `list`.
        plain = {
            name: list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value
            for name, value in given.items()
        }
        try:
            return msgspec.convert(plain, cls)
        except msgspec.ValidationError as error:
            raise UsageError(
                printable(f"crosscard cannot use the options {plain!r:.300}: {error}. ")
                + f"It takes {', '.join(cls.__struct_fields__)}, as VLLMSync does."
            ) from None
