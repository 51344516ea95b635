"""Runs one call of a linear layer, eagerly or as an operator."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.candidates import CANDIDATES
from attn8.backends.cpu import NO_KERNELS, machine
from attn8.backends.cpu.backend import capsule
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import GRADIENTS, UNREMARKABLE, tracing_reason
from attn8.dispatch.record import Call, note, recorders
from attn8.linear import on_gpu, weights
from attn8.linear.decide import Outcome, why_exact
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.torch_private import (
    in_differentiated_function,
    in_forward_differentiation,
    is_fake,
    is_traced,
)

_PLAIN = (Tensor, torch.nn.Parameter)
_UNWATCHED = "it cannot notice changes to linear weights in shared or foreign memory"
_UNNAMED = Caller()

_library = torch.library.Library("attn8", "FRAGMENT")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool transposed, ScalarType out_dtype, "
    "str precision, str? backend, Tensor? module) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool,
    precision: str, backend: str | None, caller: Caller,
) -> Tensor | None:  # fmt: skip
    """The output, or None if the layer is to run itself. Transposed weights are [in, out]."""
    traced = is_traced()
    reason = tracing_reason() if traced else None
    if reason := reason or _why_out_of_reach(x, weight, bias, traced):
        caller.warn(reason)
        if not traced and recorders.open:
            note(Call("torch", "exact", reason, None, (), (), (), caller.name, "linear"))
        return None
    if any(each is not None and each.device != x.device for each in (weight, bias)):
        return None
    if torch.is_autocast_enabled(x.device.type) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
    elif (dtype := x.dtype) != weight.dtype or (bias is not None and bias.dtype != dtype):
        return None  # For torch's own error.
    if not (x.ndim and x.is_floating_point() and x.shape[-1] == weight.shape[not transposed]):
        return None
    if not traced:
        return run(x, weight, bias, transposed, dtype, precision, backend, caller)
    caller.note_traced_call()
    # A CPU tensor among a GPU graph's inputs would keep it from being captured.
    tag = caller.tag if x.is_cpu else None
    return torch.ops.attn8.linear.default(  # type: ignore[no-any-return]
        x, weight, bias, transposed, dtype, precision, backend, tag
    )


def _why_out_of_reach(x: Tensor, weight: Tensor, bias: Tensor | None, traced: bool) -> str | None:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    for tensor in tensors:
        is_plain = type(tensor) in _PLAIN or (traced and is_fake(tensor))
        if not is_plain or tensor.is_nested or tensor.layout != torch.strided:
            return "its linear layers take no nested, sparse or subclassed tensor"
        if tensor.device.type not in CANDIDATES:
            return f"its linear layers do not run on {tensor.device.type}"
    if x.is_cpu and not traced and type(weight) is not torch.nn.Parameter:
        return "the weights of a linear layer are computed anew for each call"
    if (
        (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or in_forward_differentiation()
        or (not traced and in_differentiated_function())
    ):
        return GRADIENTS
    return None


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype,
    precision: str, backend: str | None, caller: Caller,
) -> Tensor | None:  # fmt: skip
    if backend == "triton" or not x.is_cpu:
        outcome = on_gpu.run(x, weight.T if transposed else weight, bias, dtype, precision, backend)
    else:
        outcome = _run_on_cpu(x, weight, bias, transposed, dtype, precision, backend)
    if outcome.reason is None:
        caller.linear_calls += 1
        caller.notices.met_attention = True
    elif outcome.reason not in UNREMARKABLE:
        caller.warn(outcome.reason)
    if recorders.open:
        outputs, inputs = weight.shape[::-1] if transposed else weight.shape
        shapes = (1, 1, x.numel() // inputs, inputs), (1, 1, outputs, inputs), ()
        method = outcome.backend, "exact" if outcome.reason else precision, outcome.reason
        note(Call(*method, outcome.kernel, *shapes, caller.name, "linear", outcome.widened))
    return outcome.out


def _run_on_cpu(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype,
    precision: str, backend: str | None,
) -> Outcome:  # fmt: skip
    if NO_KERNELS:
        return Outcome(reason=NO_KERNELS)
    outputs, inputs = weight.shape[::-1] if transposed else weight.shape
    tokens, isa = x.numel() // inputs, machine.selected()
    if reason := why_exact(tokens, outputs * inputs, dtype, isa, backend):
        return Outcome(reason=reason)
    out, widened = x.new_empty((*x.shape[:-1], outputs), dtype=dtype), None
    rows = x if x.is_contiguous() else x.reshape(tokens, inputs)
    if bias is not None and bias.untyped_storage() is weight.untyped_storage():
        bias = bias.clone()  # Taking its address would count as a write to the weights.
    while widened is None and (layer := weights.packed(weight, transposed, isa)):
        widened = layer.run(
            capsule(rows), capsule(bias), to_dlpack(out),
            LINEAR_NOISE_LIMITS[precision], machine.threads(),
        )  # fmt: skip
        if widened is None:
            weights.forget(weight)
    if widened is None:
        return Outcome(reason=_UNWATCHED)
    if widened:
        chosen = rows.reshape(tokens, inputs)[widened]
        out.view(tokens, outputs)[widened] = exact(chosen, weight, bias, transposed, dtype)
    return Outcome(out, None, "cpu", isa, len(widened))


def exact(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype
) -> Tensor:
    bias = None if bias is None else bias.to(weight.dtype)
    with torch.autocast(x.device.type, enabled=False):
        out = functional.linear(x.to(weight.dtype), weight.T if transposed else weight, bias)
    return out.to(dtype)


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype,
    precision: str, backend: str | None, tag: Tensor | None,
) -> Tensor:  # fmt: skip
    caller = _UNNAMED if tag is None else Caller.of(tag)
    out = run(x, weight, bias, transposed, dtype, precision, backend, caller)
    return exact(x, weight, bias, transposed, dtype).contiguous() if out is None else out


def _fake_linear(
    x: Tensor, weight: Tensor, _: Tensor | None, transposed: bool, dtype: torch.dtype, *__: object
) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[transposed]), dtype=dtype)


_library.impl("linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("attn8::linear", _fake_linear, lib=_library)
