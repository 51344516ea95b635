import os
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, settings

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

if TRITON_DEVICE:
    ISAS = ()  # The GPU backend is tested without building the extension.
else:
    import foreign
    from attn8.backends.cpu import machine

    ISAS = machine.runnable()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    monkeypatch.setenv("ATTN8_ISA", request.param)
    return request.param


collect_ignore = [] if TRITON_DEVICE else ["backends/test_triton.py"]


def engines(precisions):
    """Every backend and instruction set, in each of the precisions."""
    if TRITON_DEVICE:
        found = [Engine("triton", None, precision, TRITON_DEVICE) for precision in precisions]
    elif foreign.BUILDS:
        found = [
            Engine("cpu", isa, precision)
            for isa in foreign.FOREIGN_ISAS
            for precision in precisions
        ]
    else:
        kernels = [*(("cpu", isa) for isa in ISAS), ("reference", None)]
        found = [Engine(*kernel, precision) for kernel in kernels for precision in precisions]
        found.append(Engine(None, None, "exact"))
    return pytest.fixture(params=found, ids=str)


@engines(["auto", "int16"])
def engine(request, monkeypatch):
    """The precisions that keep their bound on any input."""
    return request.param.activate(monkeypatch)


@engines(["auto"])
def auto_engine(request, monkeypatch):
    return request.param.activate(monkeypatch)


@engines(["auto", "int8", "int16", "fp8"])
def any_engine(request, monkeypatch):
    return request.param.activate(monkeypatch)


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    """Two thirds of the interpreter's time goes on work that changes no result."""
    if TRITON_DEVICE != "cpu":
        yield
        return
    from triton.language import float64
    from triton.runtime import interpreter

    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    create_dot = builder.create_dot

    def call_from_a_kernel(self, *args, **kwargs):
        if not self.fn.__module__.startswith("attn8"):
            patch_language(self.fn)  # For attn8's functions, the launch has done it.
        return self.rewrite()(*args, **kwargs)

    def dot(a, b, d, *options):
        """The order of BLAS's float32 sums depends on the tile's height. A GPU's does not."""
        if d.data.dtype != "float32":
            return create_dot(a, b, d, *options)
        wide = create_dot(
            a, b, interpreter.TensorHandle(d.data.astype("float64"), float64), *options
        )
        return interpreter.TensorHandle(wide.data.astype("float32"), d.dtype.scalar)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "create_dot", dot)
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_from_a_kernel)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_tuning_of_the_users(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN8_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
