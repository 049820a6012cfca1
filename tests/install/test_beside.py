"""Installing beside torch and vLLM replaces nothing, by pip's own report."""

import sys
from importlib.metadata import distributions, metadata

import pytest
from packaging.utils import canonicalize_name

from tests.install.environments import would_install

pytestmark = pytest.mark.slow

# Each extra only adds requirements, so what holds for all of them together holds for each.
EXTRAS = ",".join(metadata("crosscard").get_all("Provides-Extra"))

# The oldest transformers, safetensors and ray that each vLLM allows, and a numpy that suits its numba.
INTEL_HOSTS = {
    "vllm-0.14": "vllm=0.14.0+xpu torch=2.9.1+xpu pytorch-triton-xpu=3.5.0 numba=0.61.2 numpy=1.26.4"
    " transformers=4.56.0 safetensors=0.4.3 ray=2.48.0",
    "vllm-0.31": "vllm=0.31.0+xpu torch=2.13.0+xpu triton-xpu=3.7.1 numba=0.65.0 numpy=2.3.5"
    " transformers=5.10.4 safetensors=0.6.2",
}


def harmful(names, installed):
    """What replaces a package, or brings the CUDA stack. `triton` overwrites the files of Intel's Triton."""
    names = names - {"crosscard"}
    cuda = {name for name in names if name.startswith(("nvidia-", "cuda-", "triton"))} - {"nvidia-ml-py"}
    return (names & installed) | cuda


@pytest.mark.parametrize("stack", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_beside_the_running_environment(stack, wheel):
    installed = {canonicalize_name(package.name) for package in distributions()}
    assert stack in installed
    assert harmful(would_install(sys.executable, f"{wheel}[demo,bench,ray]"), installed) == set()


@pytest.mark.parametrize("host", INTEL_HOSTS)
def test_beside_intel_builds_with_every_extra(host, environment, wheel):
    versions = dict(pin.split("=") for pin in INTEL_HOSTS[host].split())
    triton = [f"{name}=={version}" for name, version in versions.items() if "triton" in name]
    for name, version in versions.items():
        environment.pretend(name, version, triton if name == "torch" else ())
    names = would_install(environment.python, f"{wheel}[{EXTRAS}]")
    assert {"crosscard", "matplotlib"} <= names
    assert harmful(names, set(versions)) == set()


def test_with_no_extra_pip_does_not_look_at_torch(environment, wheel):
    # Asked for torch, pip would mend this one by replacing it with a CUDA build.
    environment.pretend("torch", "2.9.1+xpu", ["pytorch-triton-xpu==3.5.0"])
    assert harmful(would_install(environment.python, wheel), {"torch"}) == set()


def test_a_replacement_would_be_seen(environment):
    environment.pretend("psutil", "5.0.0")
    assert harmful(would_install(environment.python, "psutil>=5.9"), {"psutil"}) == {"psutil"}
