"""Runs one call of a linear layer, eagerly or as an operator."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.cpu import NO_KERNELS, machine
from attn8.backends.cpu.backend import capsule
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import GRADIENTS, UNREMARKABLE, tracing_reason
from attn8.dispatch.record import Call, note, recorders
from attn8.linear import weights
from attn8.linear.decide import why_exact
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.torch_private import (
    in_differentiated_function,
    in_forward_differentiation,
    is_fake,
    is_traced,
)

_PLAIN = (Tensor, torch.nn.Parameter)
_UNWATCHED = "it cannot notice changes to linear weights in shared or foreign memory"

_library = torch.library.Library("attn8", "FRAGMENT")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, bool transposed, ScalarType out_dtype, "
    "str precision, str? backend, Tensor module) -> Tensor",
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
    if torch.is_autocast_enabled("cpu") and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    elif (dtype := x.dtype) != weight.dtype or (bias is not None and bias.dtype != dtype):
        return None  # For torch's own error.
    if not (x.ndim and x.is_floating_point() and x.shape[-1] == weight.shape[not transposed]):
        return None
    if not traced:
        return run(x, weight, bias, transposed, dtype, precision, backend, caller)
    caller.note_traced_call()
    return torch.ops.attn8.linear.default(  # type: ignore[no-any-return]
        x, weight, bias, transposed, dtype, precision, backend, caller.tag
    )


def _why_out_of_reach(x: Tensor, weight: Tensor, bias: Tensor | None, traced: bool) -> str | None:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    for tensor in tensors:
        is_plain = type(tensor) in _PLAIN or (traced and is_fake(tensor))
        if not is_plain or tensor.is_nested or tensor.layout != torch.strided:
            return "its linear layers take no nested, sparse or subclassed tensor"
        if not tensor.is_cpu:
            return "its linear layers run on the CPU only"
    if not traced and type(weight) is not torch.nn.Parameter:
        return "the weights of a linear layer are computed anew for each call"
    if (
        (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or in_forward_differentiation()
        or (not traced and in_differentiated_function())
    ):
        return GRADIENTS
    return NO_KERNELS


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype,
    precision: str, backend: str | None, caller: Caller,
) -> Tensor | None:  # fmt: skip
    outputs, inputs = weight.shape[::-1] if transposed else weight.shape
    tokens, isa = x.numel() // inputs, machine.selected()
    reason = why_exact(tokens, outputs * inputs, dtype, isa, backend)
    out, widened = None, None
    if reason is None:
        out = x.new_empty((*x.shape[:-1], outputs), dtype=dtype)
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
            out, reason = None, _UNWATCHED
        elif widened:
            chosen = rows.reshape(tokens, inputs)[widened]
            out.view(tokens, outputs)[widened] = exact(chosen, weight, bias, transposed, dtype)
    if reason is None:
        caller.linear_calls += 1
        caller.notices.met_attention = True
    elif reason not in UNREMARKABLE:
        caller.warn(reason)
    if recorders.open:
        call = Call(
            "cpu", precision, None, isa, (1, 1, tokens, inputs), (1, 1, outputs, inputs), (),
            caller.name, "linear", len(widened or ()),
        )  # fmt: skip
        fell_back = replace(call, backend="torch", precision="exact", fallback=reason, kernel=None)
        note(fell_back if reason else call)
    return out


def exact(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype
) -> Tensor:
    bias = None if bias is None else bias.to(weight.dtype)
    with torch.autocast("cpu", enabled=False):
        out = functional.linear(x.to(weight.dtype), weight.T if transposed else weight, bias)
    return out.to(dtype)


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype,
    precision: str, backend: str | None, tag: Tensor,
) -> Tensor:  # fmt: skip
    out = run(x, weight, bias, transposed, dtype, precision, backend, Caller.of(tag))
    return exact(x, weight, bias, transposed, dtype).contiguous() if out is None else out


def _fake_linear(
    x: Tensor, weight: Tensor, _: Tensor | None, transposed: bool, dtype: torch.dtype, *__: object
) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[transposed]), dtype=dtype)


_library.impl("linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("attn8::linear", _fake_linear, lib=_library)
