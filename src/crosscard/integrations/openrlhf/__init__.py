"""Makes OpenRLHF's Ray trainers sync their weights through crosscard."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Literal

from crosscard.errors import UsageError


def enable_openrlhf(
    *,
    delta: Literal["auto"] | bool = "auto",
    transport: str | None = None,
    timeout: float = 60,
    checksum: bool = True,
    exclude: str | Iterable[str] | None = None,
    check: Literal["warn", "raise"] | None = "raise",
) -> None:
    """Call in the driver, before OpenRLHF makes its engines and actors. The arguments are `VLLMSync`'s."""
    from crosscard.integrations.vllm.actors.options import Options

    patterns = exclude if exclude is None or isinstance(exclude, str) else list(exclude)
    options = Options.parse(
        {
            "delta": delta,
            "transport": transport,
            "timeout": timeout,
            "checksum": checksum,
            "exclude": patterns,
            "check": check,
        }
    )
    if find_spec("openrlhf") is None:
        raise UsageError("crosscard.enable_openrlhf() found no OpenRLHF. Run `pip install 'openrlhf[vllm]'`.")
    from crosscard.integrations.openrlhf import patches

    patches.install(options)
