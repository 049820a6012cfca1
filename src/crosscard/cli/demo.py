from importlib.util import find_spec
from typing import Annotated

import typer

from crosscard.errors import UsageError


def demo(
    model: Annotated[
        str, typer.Option(help="A causal language model's folder or Hugging Face name.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    steps: Annotated[int, typer.Option(min=1, help="Policy-gradient steps to take.")] = 8,
) -> None:
    """Train a small model in one process, and sync it to a sampler in another. Needs no vLLM."""
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise UsageError(f"the demo needs {' and '.join(missing)}. Install the extra: pip install 'crosscard[demo]'")

    from crosscard.demo.show import run_demo

    run_demo(model, steps)
