"""Whether a server should return sampling masks: for each token, the candidates that it was drawn from.

TRL needs them to compute importance ratios under top-k, top-p or min-p. They cannot simply be on. With
`--return-sampling-mask`, vLLM refuses every request that is greedy or has no top-k, which is TRL's default.
"""

import re
from collections.abc import Mapping

from crosscard.placement.names import Device
from crosscard.placement.request import Role
from crosscard.placement.server import Additions
from crosscard.placement.vllm_command import VllmCommand
from crosscard.placement.vllm_install import VllmInstall

_FLAG = "return-sampling-mask"
# vLLM refuses masks beside these, or may fall back to its first model runner, which has none.
_CLASHING = (
    *("speculative-config", "spec-method", "spec-model", "diffusion-config", "logits-processors"),
    *("compilation-config", "enable-dbo", "ubatch-size", "enable-elastic-ep", "mamba-cache-mode"),
)


def add_masks(
    trainer: Role,
    vllm: VllmCommand,
    install: VllmInstall | None,
    device: Device,
    environ: Mapping[str, str],
    additions: Additions,
) -> None:
    top_k = _top_k(trainer)
    if top_k is None or vllm.flags.keys() & {_FLAG, f"no-{_FLAG}"}:
        return
    if obstacle := _obstacle(vllm, install, device, environ):
        additions.notes.append(f"the trainer has top_k {top_k}, but --{_FLAG} is left out, as {obstacle}")
    else:
        additions.flags.append(f"--{_FLAG}")
        additions.notes.append(f"adding --{_FLAG} for top_k {top_k}; vLLM then refuses greedy and unfiltered requests")


def _top_k(trainer: Role) -> int | None:
    flags = trainer.trl_settings()
    top_k = flags.get("top-k", "")
    greedy = re.fullmatch(r"0+\.?0*", flags.get("temperature", ""))
    return int(top_k) if re.fullmatch(r"[1-9][0-9]{0,8}", top_k) and not greedy else None


def _obstacle(vllm: VllmCommand, install: VllmInstall | None, device: Device, environ: Mapping[str, str]) -> str | None:
    if install is None:
        return "the server's vLLM is unknown"
    if install.release < (0, 28):
        return f"vLLM {install.version} lacks it"
    if clash := next((flag for flag in vllm.flags if flag.partition(".")[0] in _CLASHING), None):
        return f"it may not work with --{clash}"
    if vllm.flags.get("logprobs-mode", "processed_logprobs") != "processed_logprobs":
        return "it needs --logprobs-mode processed_logprobs"
    # The second runner is the default from 0.29, given Triton, and the only one from 0.34.
    by_default = install.release >= ((0, 34) if device == Device.CPU else (0, 29))
    if environ.get("VLLM_USE_V2_MODEL_RUNNER", str(int(by_default))) != "1":
        return "it needs vLLM's Model Runner V2, which this server may not use"
    return None
