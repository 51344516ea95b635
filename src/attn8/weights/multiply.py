"""Runs one call of a linear layer, eagerly or as an operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear  # A later patch of it is not to act twice.
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from attn8.backends.candidates import CANDIDATES
from attn8.backends.cpu import NO_KERNELS, _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import GRADIENTS, UNREMARKABLE, tracing_reason
from attn8.dispatch.record import Call, note, recorders
from attn8.images.pending import plain
from attn8.images.terms import Term, write
from attn8.spec.dtypes import DTYPE_NUMBERS, NUMBERED_DTYPES
from attn8.spec.method import Method
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.spec.weight_format import Form
from attn8.torch_private import (
    in_differentiated_function,
    in_forward_differentiation,
    is_fake,
    is_jit_tracing,
    is_traced,
)
from attn8.weights import coding, format_1, on_gpu
from attn8.weights.coded import CodedWeight
from attn8.weights.decide import (
    FEWEST_TOKENS_TO_CHECK,
    MOST_TOKENS_FOR_A_HEAD,
    WRITABLE_BY_OTHERS,
    Outcome,
    why_decoded,
    why_exact,
)
from attn8.weights.mirror import Mirror

_PLAIN = (Tensor, torch.nn.Parameter, CodedWeight)
UNNAMED = Caller()
# By the address of a matrix's codes: who is shown its inputs, outside fused blocks.
observers: dict[int, Callable[[Tensor], None]] = {}

_library = torch.library.Library("attn8", "FRAGMENT")
OPERATOR_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
_REST = "int out_dtype, str precision, str? backend, Tensor? module"
_library.define(
    f"linear(Tensor x, Tensor weight, Tensor? bias, bool transposed, {_REST}, bool is_head=False) "
    "-> Tensor",
    tags=OPERATOR_TAGS,
)
_library.define(
    f"coded_linear(Tensor x, Tensor codes, Tensor? bias, int[] form, {_REST}) -> Tensor",
    tags=OPERATOR_TAGS,
)


class Product(NamedTuple):
    """X W^T + b."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    transposed: bool = False  # Whether the weights are [in, out].
    is_head: bool = False


class _Checked(NamedTuple):
    """A product whose tensors fit together."""

    x: Tensor
    weight: Tensor  # Floats, or the bytes of one matrix.
    bias: Tensor | None
    form: Form
    dtype: torch.dtype


def multiply(product: Product, method: Method, caller: Caller) -> Tensor | None:
    """The output, or None if the layer is to run itself."""
    x, weight, bias, transposed, is_head = product
    x, traced = plain(x), is_traced()
    reason = why_not_traced(weight) if traced else None
    if reason := reason or why_out_of_reach(x, weight, bias, traced):
        if caller is not UNNAMED:
            caller.warn(reason)
        if not traced and recorders.open:
            note(Call("torch", "exact", reason, None, (), (), (), caller.name, "linear"))
        return None
    if (dtype := _output_dtype(x, weight, bias, transposed)) is None:
        return None  # For torch's own error.
    outputs = weight.shape[transposed]
    if bias is not None and (bias.ndim != 1 or bias.shape[0] != outputs):
        out = multiply(product._replace(bias=None), method, caller)
        fits = out is not None and bias.ndim <= out.ndim
        return out.add_(bias) if out is not None and fits else None
    if traced and dtype not in DTYPE_NUMBERS:
        return None
    if type(weight) is CodedWeight:
        codes, form = weight.matrix_codes(transposed), weight.form
        if codes is None:
            return None
        if not traced:
            return _run(_Checked(x, codes, bias, form, dtype), method, caller)
        operator, given = torch.ops.attn8.coded_linear, (x, codes, bias, [int(y) for y in form])
    elif not traced:
        form = Form(outputs, x.shape[-1], transposed, is_head)
        return _run(_Checked(x, weight, bias, form, dtype), method, caller)
    else:
        operator, given = torch.ops.attn8.linear, (x, weight, bias, transposed)  # type: ignore[assignment]
    caller.note_traced_call()
    # A CPU tensor among a GPU graph's inputs would keep it from being captured.
    tag = caller.tag if x.is_cpu and caller is not UNNAMED else None
    last = (True,) if is_head and type(weight) is not CodedWeight else ()
    settings = DTYPE_NUMBERS[dtype], method.precision, method.backend, tag
    return operator.default(*given, *settings, *last)  # type: ignore[no-any-return]


def why_not_traced(weight: Tensor) -> str | None:
    if type(weight) is CodedWeight and is_jit_tracing():  # It would save no numbers.
        raise RuntimeError("torch.jit.trace cannot hold a weight in 8 bits; use torch.export")
    return tracing_reason()


def _output_dtype(x: Tensor, weight: Tensor, bias: Any, transposed: bool) -> torch.dtype | None:
    device = x.device
    if weight.device != device or (bias is not None and bias.device != device) or weight.ndim != 2:
        return None
    if not (x.ndim and x.is_floating_point() and x.shape[-1] == weight.shape[not transposed]):
        return None
    if torch.is_autocast_enabled(device.type) and weight.dtype != torch.float64:
        return torch.get_autocast_dtype(device.type)
    return x.dtype if x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype) else None


def why_out_of_reach(x: Tensor, weight: Tensor, bias: Tensor | None, traced: bool) -> str | None:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    for tensor in tensors:
        is_plain = type(tensor) in _PLAIN[: 2 + (tensor is weight)] or (traced and is_fake(tensor))
        if not is_plain or tensor.is_nested or tensor.layout != torch.strided:
            return "its linear layers take no nested, sparse or subclassed tensor"
        if not tensor.is_cpu and tensor.device.type not in CANDIDATES:
            return f"its linear layers do not run on {tensor.device.type}"
    if (
        (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or in_forward_differentiation()
        or (not traced and in_differentiated_function())
    ):
        return GRADIENTS
    return None


def _run(call: _Checked, method: Method, caller: Caller) -> Tensor | None:
    """Float weights are left to their layer where 8 bits do not pay. Codes always give a result."""
    x, weight, bias, form, dtype = call
    is_coded, tokens = weight.dtype == torch.uint8, x.numel() // form.inputs
    is_on_cpu = x.is_cpu and method.backend != "triton"
    if form.centred and not is_coded and (tokens > MOST_TOKENS_FOR_A_HEAD or not is_on_cpu):
        return None
    if observers and is_coded and (observe := observers.get(weight.data_ptr())):
        observe(x)
    rows = None  # The weights as [outputs, inputs].
    if method.precision == "exact":
        outcome = Outcome()
    elif is_on_cpu:
        outcome = _run_on_cpu(call, tokens, method)
    elif is_coded and on_gpu.takes_codes(weight, form):
        outcome = on_gpu.run(x, weight, bias, dtype, *method[:2], form)
    else:
        rows = (
            coding.decode(weight, form, dtype)
            if is_coded
            else weight.T
            if form.transposed
            else weight
        )
        # The GPU's kernels do not centre a vocabulary.
        outcome = Outcome() if form.centred else on_gpu.run(x, rows, bias, dtype, *method[:2])
    caller.linear_calls += outcome.out is not None
    report(outcome, method, caller, "linear", tokens, form.inputs, form.outputs)
    if outcome.out is None and is_coded:
        return exact(
            x, coding.decode(weight, form, dtype) if rows is None else rows, bias, False, dtype
        )
    return outcome.out


def report(
    outcome: Outcome, method: Method, caller: Caller, kind: str, tokens: int, inputs: int,
    outputs: int,
) -> None:  # fmt: skip
    """Warns if attn8 was idle, and records the call."""
    if outcome.out is not None:
        caller.notices.met_attention = True
    elif outcome.reason not in UNREMARKABLE and caller is not UNNAMED:
        caller.warn(outcome.reason or "")
    if recorders.open:
        shapes = (1, 1, tokens, inputs), (1, 1, outputs, inputs), ()
        how = outcome.backend, "exact" if outcome.out is None else method.precision, outcome.reason
        note(Call(*how, outcome.kernel, *shapes, caller.name, kind, outcome.widened))


def _run_on_cpu(call: _Checked, tokens: int, method: Method) -> Outcome:
    if NO_KERNELS:
        return Outcome(reason=NO_KERNELS)
    (x, codes, bias, form, dtype), isa, floats = call, machine.selected(), None
    if codes.dtype == torch.uint8:
        if reason := why_decoded(tokens, x.dtype, isa, method.backend):
            return Outcome(reason=reason)
    elif reason := why_exact(tokens, form.outputs * form.inputs, dtype, isa, method.backend):
        return Outcome(reason=reason)
    else:
        may_read = tokens >= FEWEST_TOKENS_TO_CHECK or method.backend == "cpu"
        entry, storage = Mirror.entry(call.weight, form, may_read)
        if entry is None:
            return Outcome(reason=WRITABLE_BY_OTHERS)
        if bias is not None and bias.untyped_storage() is storage:
            bias = bias.clone()  # Taking its address would count as a write to the weights.
        codes, floats = entry.codes, to_dlpack(entry.floats)
    # Another thread may give these other memory.
    codes, bias = codes.detach(), None if bias is None else bias.detach()
    out = x.new_empty((*x.shape[:-1], form.outputs), dtype=dtype)
    widened = _native.linear(
        isa, capsule(_as_rows(x)), capsule(codes),
        floats, capsule(bias), to_dlpack(out), LINEAR_NOISE_LIMITS[method.precision],
        machine.threads(),
    )  # fmt: skip
    return Outcome(out, None, "cpu", isa, widened)


def _as_rows(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return x
    if x.ndim == 3 and x.stride(1) == 1:  # An image's pixels, which torch is slow to transpose.
        return write(x.new_empty(x.shape).mT, [Term(x.detach().mT)]).mT
    return x.reshape(-1, x.shape[-1])


def exact(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, dtype: torch.dtype
) -> Tensor:
    bias = None if bias is None else bias.to(weight.dtype)
    with torch.autocast(x.device.type, enabled=False):
        out = linear(x.to(weight.dtype), weight.T if transposed else weight, bias)
    return out.to(dtype)


def caller_of(tag: Tensor | None) -> Caller:
    return _IN_GRAPHS if tag is None else Caller.of(tag)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, about: Any, *rest: Any) -> Tensor:
    """Of both operators. `about` is the form of codes, or whether floats are transposed."""
    dtype_number, precision, backend, tag, *is_head = rest
    dtype = NUMBERED_DTYPES[dtype_number]
    form = Form(*about) if isinstance(about, list) else Form.of(weight, about, any(is_head))
    if isinstance(about, list):  # An exported program may be older.
        weight = format_1.current(weight, form._replace(experts=0))
    out = _run(_Checked(x, weight, bias, form, dtype), Method(precision, backend), caller_of(tag))
    return (exact(x, weight, bias, about, dtype) if out is None else out).contiguous()


def _fake_linear(x: Tensor, weight: Tensor, _: Any, about: Any, dtype: int, *__: Any) -> Tensor:
    outputs = about[0] if isinstance(about, list) else weight.shape[about]
    return x.new_empty((*x.shape[:-1], outputs), dtype=NUMBERED_DTYPES[dtype])


_IN_GRAPHS = Caller()
for _name in ("linear", "coded_linear"):
    _library.impl(_name, _linear, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attn8::{_name}", _fake_linear, lib=_library)
