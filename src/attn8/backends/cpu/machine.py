"""Which kernel this process uses, and on whose threads."""

import functools
import math
import os
import warnings
from pathlib import Path

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.cpu import _native
from attn8.numerics.metrics import relative_error
from attn8.spec.recipe import FINEST, PADDING_BIAS, RECIPES
from attn8.spec.weight_format import Form


@functools.cache
def native_precision(name: str) -> "_native.Precision":
    return _native.Precision(
        usual=RECIPES[name][:3],
        fewest_outputs=RECIPES[name].fewest_outputs,
        for_few_outputs=FINEST[:3],
        padding_bias=PADDING_BIAS,
    )


@functools.cache
def built() -> tuple[str, ...]:
    return tuple(name for name, _ in _native.instruction_sets())


@functools.cache
def runnable() -> tuple[str, ...]:
    return tuple(name for name, runs in _native.instruction_sets() if runs)


def selected() -> str:
    """The fastest instruction set, unless ATTN8_ISA names one."""
    forced = os.environ.get("ATTN8_ISA", "").strip().lower()
    if not forced:
        return _fastest()
    if forced not in runnable():
        trouble = "cannot run on this CPU" if forced in built() else "is not in this build"
        raise ValueError(
            f"ATTN8_ISA={forced} {trouble}; unset it or use one of {', '.join(runnable())}"
        )
    if failure := _self_check(forced):
        raise ValueError(f"ATTN8_ISA={forced} {failure}; unset it")
    return forced


@functools.cache
def _fastest() -> str:
    for isa in runnable()[:0:-1]:
        failure = _self_check(isa)
        if failure is None:
            return isa
        warnings.warn(f"attn8's {isa} kernel {failure}, and is OFF", RuntimeWarning, stacklevel=1)
    return "scalar"


@functools.cache
def _self_check(isa: str) -> str | None:
    """Compares a set's kernels with the portable ones, on ragged sizes."""
    attended, multiplied = _attention("scalar", "int16"), _linear("scalar", 0.0, True)
    results = {
        "int8 attention": (_attention(isa, "int8"), attended, 0.05),
        "int16 attention": (_attention(isa, "int16"), attended, 0.001),
        "a linear layer": (_linear(isa, math.inf), multiplied, 0.03),
        "a linear layer's widened tokens": (_linear(isa, 0.0), multiplied, 0.03),
        "a linear layer's floats": (_linear(isa, 0.0, True), multiplied, 0.001),
    }
    for name, (got, want, bound) in results.items():
        if not (error := relative_error(got, want)) <= bound:
            return f"failed its self-check in {name}, by {error:.1%}"
    return None


def _random(*shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _attention(isa: str, precision: str) -> torch.Tensor:
    inputs = _random(3, 1, 1, 75, 70)
    out = torch.empty_like(inputs[0])
    query, key, value = map(to_dlpack, inputs)
    call = _native.AttentionCall(isa, native_precision(precision), query, key, value, scale=0.1)
    call.run(to_dlpack(out), None, 1)
    return out


def _linear(isa: str, noise_limit: float, has_floats: bool = False) -> torch.Tensor:
    form, tokens = Form(outputs=75, inputs=150), 37
    weight, x = _random(form.outputs + tokens, form.inputs).split(form.outputs)
    codes = x.new_zeros(form.nbytes, dtype=torch.uint8)
    out: torch.Tensor = x.new_empty(tokens, form.outputs)
    parts = form.parts(codes)
    parts.header.copy_(form.header())
    parts.gains.fill_(1)
    _native.encode_weights(isa, to_dlpack(weight), to_dlpack(codes), 1.0, 1)
    for rows in (slice(1), slice(1, None)):  # One token takes another path than many.
        given = to_dlpack(x[rows]), to_dlpack(codes), to_dlpack(weight) if has_floats else None
        _native.linear(isa, *given, None, to_dlpack(out[rows]), noise_limit, 1)
    return out


def threads() -> int:
    return torch.get_num_threads() if _found_torch_threads() else 1


@functools.cache
def _found_torch_threads() -> bool:
    folder = Path(torch.__file__).parent / "lib"
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        # The bare name finds a copy that was loaded from elsewhere, as conda's is.
        if _native.use_threads_of(str(folder / name)) or _native.use_threads_of(name):
            return True
    warnings.warn("attn8 cannot reach torch's thread pool and will use one core", stacklevel=1)
    return False
