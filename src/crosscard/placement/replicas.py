"""Refuses servers that are not of one model, since a sync would overwrite them all."""

import itertools
import os
import re
from collections.abc import Mapping

from crosscard.errors import UsageError
from crosscard.placement.vllm_command import ServerCommand


def require_one_model(servers: Mapping[str, ServerCommand]) -> None:
    for (name, server), (other_name, other) in itertools.combinations(servers.items(), 2):
        if server.models and other.models and set(map(_plain, server.models)).isdisjoint(map(_plain, other.models)):
            first, second = (repr(" ".join(each.models)) for each in (server, other))
            raise UsageError(
                f"{name} serves {first} and {other_name} {second}. Every --server is a replica of the policy, and the "
                "first sync would overwrite it. Give a judge or a reward model as --service."
            )


def _plain(model: str) -> str:
    """One spelling for each folder, and for a model's name and its copy in Hugging Face's cache."""
    if not (os.path.exists(model) or model.startswith((".", "/"))):
        return model.rstrip("/").lower()
    path = os.path.realpath(model)
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", path)
    return cached[1].replace("--", "/").lower() if cached else path
