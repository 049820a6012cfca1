"""Stands in for OpenRLHF's hardware: its calls to CUDA, flash-attn, and DeepSpeed's compiled kernels."""

import sys
from unittest import mock

from wrapt import register_post_import_hook


class _Card(str):
    """The CPU as a device, and an index where OpenRLHF writes `cuda:{index}`."""

    def __format__(self, spec):
        return "0"


def _replace_cuda(_):
    import torch

    torch.cuda.current_device = lambda: _Card("cpu")
    torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None


def _replace_kernels(module):
    make_mesh, make_config = module.init_device_mesh, module.get_train_ds_config

    def with_torchs_adam(**options):
        config = make_config(**options)
        if "optimizer" in config:
            config["optimizer"]["params"]["torch_adam"] = True
        return config

    module.init_device_mesh = lambda _, *args, **kwargs: make_mesh("cpu", *args, **kwargs)
    module.get_train_ds_config = with_torchs_adam


def install():
    """Ray calls this in every worker."""
    for name in ("flash_attn.bert_padding", "flash_attn.utils.distributed"):  # which only packed samples use
        sys.modules[name] = mock.NonCallableMock(__spec__=None)
    register_post_import_hook(_replace_cuda, "deepspeed")
    register_post_import_hook(lambda module: setattr(module, "build_shm_op", lambda: None), "deepspeed.comm.torch")
    register_post_import_hook(_replace_kernels, "openrlhf.utils.deepspeed.deepspeed")
