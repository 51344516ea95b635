import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from attn8.backends.cpu import machine
from engines import TRITON_DEVICE, Engine

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=machine.runnable())
def isa(request, monkeypatch):
    monkeypatch.setenv("ATTN8_ISA", request.param)
    return request.param


collect_ignore = [] if TRITON_DEVICE else ["backends/test_triton.py"]


def engines(precisions):
    """Every backend and instruction set, in each of the precisions."""
    if TRITON_DEVICE:
        found = [Engine("triton", None, precision, TRITON_DEVICE) for precision in precisions]
    else:
        kernels = [*(("cpu", isa) for isa in machine.runnable()), ("reference", None)]
        found = [Engine(*kernel, precision) for kernel in kernels for precision in precisions]
        found.append(Engine(None, None, "exact"))
    return pytest.fixture(params=found, ids=str)


@engines(["auto", "int16"])
def engine(request, monkeypatch):
    """The precisions that keep their bound on any input."""
    return request.param.activate(monkeypatch)


@engines(["auto", "int8", "int16", "fp8"])
def any_engine(request, monkeypatch):
    return request.param.activate(monkeypatch)
