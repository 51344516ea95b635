"""Runs one call of a convolution, eagerly or as an operator."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from attn8.backends.cpu import NO_KERNELS, _native, machine
from attn8.backends.cpu.backend import capsule
from attn8.dispatch.caller import Caller
from attn8.images import memory
from attn8.images.pending import Pending, Value, open_scope, plain
from attn8.images.terms import Term, has_channels_last, strides_of
from attn8.spec.dtypes import DTYPE_NUMBERS, NUMBERED_DTYPES
from attn8.spec.method import Method
from attn8.spec.recipe import LINEAR_NOISE_LIMITS
from attn8.spec.weight_format import DTYPES, Form
from attn8.torch_private import is_traced
from attn8.weights import coding
from attn8.weights.coded import CodedWeight
from attn8.weights.decide import (
    FEWEST_TOKENS_TO_CHECK,
    WRITABLE_BY_OTHERS,
    Outcome,
    why_decoded,
    why_exact,
)
from attn8.weights.layers import why_not_convolved
from attn8.weights.mirror import Mirror
from attn8.weights.multiply import (
    OPERATOR_TAGS,
    UNNAMED,
    caller_of,
    report,
    why_not_traced,
    why_out_of_reach,
)

_ON_A_CPU = "its convolutions run in 8 bits only on a CPU"
_IN_TORCH = (torch.conv1d, torch.conv2d, torch.conv3d)
_MOST_GATHERED = 1 << 22  # Floats of the patches that are multiplied again at once.

_library = torch.library.Library("attn8", "FRAGMENT")
_library.define(
    "convolution(Tensor x, Tensor weight, Tensor? bias, int[] form, int[] windows, "
    "int out_dtype, str precision, str? backend, Tensor? module) -> Tensor",
    tags=OPERATOR_TAGS,
)


class Convolution(NamedTuple):
    """The arguments of torch's function."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1


class Window(NamedTuple):
    """Of one axis."""

    taps: int
    stride: int
    before: int
    after: int
    dilation: int

    def outputs(self, size: int) -> int:
        reach = self.dilation * (self.taps - 1) + 1
        return (size + self.before + self.after - reach) // self.stride + 1


class _Checked(NamedTuple):
    """A convolution whose tensors fit together."""

    x: Tensor
    weight: Tensor  # Floats, or their bytes.
    bias: Tensor | None
    form: Form
    windows: list[Window]
    shape: tuple[int, ...]  # Of the output.
    dtype: torch.dtype

    @property
    def is_last(self) -> bool:
        """Whether torch would give the output its channels last."""
        own = self.x.is_last if type(self.x) is Pending else has_channels_last(self.x)
        return own or has_channels_last(self.weight)

    def floats(self) -> Tensor:
        is_coded = self.weight.dtype == torch.uint8
        return (
            coding.decode_whole(self.weight, self.form, torch.float32) if is_coded else self.weight
        )


def convolve(given: Convolution, method: Method, caller: Caller) -> Tensor | None:
    """The output, or None if torch is to run it."""
    x, scope = given.input, open_scope()
    if scope is None or (type(x) is Pending and vars(x).get("scope") is not scope):
        return _convolve(given._replace(input=plain(x)), method, caller)
    with scope.lock:
        return _convolve(given, method, caller)


def _convolve(given: Convolution, method: Method, caller: Caller) -> Tensor | None:
    x, weight, bias = given[:3]
    if not isinstance(x, Tensor) or x.is_nested or not isinstance(bias, Tensor | None):
        return None
    if x.ndim == weight.ndim - 1:
        out = convolve(given._replace(input=x[None]), method, caller)
        return None if out is None else out[0]
    traced, is_coded = is_traced(), type(weight) is CodedWeight
    reason = (why_not_traced(weight) if traced else None) or (None if x.is_cpu else _ON_A_CPU)
    image = x.value.terms[0].image if type(x) is Pending else x
    if reason := reason or why_out_of_reach(image, weight, bias, traced):
        if caller is not UNNAMED:
            caller.warn(reason)
        return None
    if (call := _checked(given)) is None:
        return None  # For torch's own error.
    if is_coded:
        if not (weight.form.filters and weight.is_whole and given.groups == 1):  # type: ignore[attr-defined]
            return None
        call = call._replace(weight=weight.codes)  # type: ignore[attr-defined]
    elif why_not_convolved(weight.shape, given.groups):
        return None if traced else _in_floats(call, given)
    if not traced:
        return _run(call, method, caller)
    caller.note_traced_call()
    about = [int(y) for y in call.form], [y for window in call.windows for y in window]
    tag = None if caller is UNNAMED else caller.tag
    settings = DTYPE_NUMBERS[call.dtype], method.precision, method.backend, tag
    return torch.ops.attn8.convolution.default(*call[:3], *about, *settings)  # type: ignore[no-any-return]


def _checked(given: Convolution) -> _Checked | None:
    x, weight, bias, *rest, groups = given
    dtype, filters = x.dtype, weight.shape
    if torch.is_autocast_enabled("cpu") and dtype in DTYPES and weight.dtype in DTYPES:
        dtype = torch.get_autocast_dtype("cpu")
    elif weight.dtype != dtype or (bias is not None and bias.dtype != dtype):
        return None
    if bias is not None and (bias.shape != filters[:1] or not bias.is_cpu):
        return None
    sizes: Any = x.shape, filters, *(tuple(y) if isinstance(y, list) else y for y in rest), groups
    found = _geometry(*sizes) if is_traced() else _known_geometry(*sizes)
    if found is None or dtype not in DTYPES or not weight.is_cpu:
        return None
    return _Checked(x, weight, bias, *found, dtype)


def _geometry(
    shape: Any, filters: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Form, list[Window], tuple[int, ...]] | None:
    axes, is_same = len(filters) - 2, padding == "same"
    if len(shape) != len(filters) or not 1 <= axes <= 3 or shape[1] != filters[1] * groups:
        return None
    each = [
        [*y] * (axes if len(y) == 1 else 1) if isinstance(y, tuple) else [y] * axes
        for y in (stride, 0 if is_same or padding == "valid" else padding, dilation)
    ]
    if not all(len(y) == axes and all(type(z) is int for z in y) for y in each):
        return None
    windows = []
    for taps, step, margin, gap in zip(filters[2:], *each, strict=True):
        total = gap * (taps - 1) if is_same else 2 * margin
        if min(step, gap, taps) < 1 or total < 0 or (is_same and step > 1):
            return None
        windows.append(Window(taps, step, total // 2, total - total // 2, gap))
    out = _output_shape(shape, filters[0], windows)
    return (
        (Form.of_convolution(filters), windows, out) if all(n > 0 for n in (*shape, *out)) else None
    )


_known_geometry = functools.lru_cache(maxsize=1024)(_geometry)


def _output_shape(shape: Any, filters: int, windows: list[Window]) -> tuple[int, ...]:
    return shape[0], filters, *[x.outputs(n) for x, n in zip(windows, shape[2:], strict=True)]


def _in_floats(call: _Checked, given: Convolution) -> Tensor | None:
    """A layer that 8 bits do not suit still hands its image on with the channels last."""
    x, scope = call.x, open_scope()
    if scope is None or (x.ndim != 4 and type(x) is not Pending) or x.ndim == 3:
        return None
    image = x.image() if type(x) is Pending else x.contiguous(memory_format=torch.channels_last)
    out = _IN_TORCH[x.ndim - 3](image, *given[1:])
    return Pending.of(Value((Term(out),)), call.is_last, scope)


def _run(call: _Checked, method: Method, caller: Caller) -> Tensor | None:
    outcome = Outcome() if method.precision == "exact" else _run_on_cpu(call, method)
    caller.convolution_calls += outcome.out is not None
    filters, *patch = call.form.shape
    sizes = math.prod(call.shape) // filters, math.prod(patch), filters
    report(outcome, method, caller, "convolution", *sizes)
    if outcome.out is None and call.weight.dtype == torch.uint8:
        return _exact(call)
    return outcome.out


def _run_on_cpu(call: _Checked, method: Method) -> Outcome:
    if NO_KERNELS:
        return Outcome(reason=NO_KERNELS)
    (x, codes, bias, form, windows, shape, dtype), isa = call, machine.selected()
    pixels = math.prod(shape) // form.filters
    if codes.dtype == torch.uint8:
        if reason := why_decoded(pixels, dtype, isa, method.backend):
            return Outcome(reason=reason)
    elif reason := why_exact(pixels, form.outputs * form.inputs, dtype, isa, method.backend):
        return Outcome(reason=reason)
    else:
        may_read = pixels >= FEWEST_TOKENS_TO_CHECK or method.backend == "cpu"
        if (entry := Mirror.entry(call.weight, form, may_read)[0]) is None:
            return Outcome(reason=WRITABLE_BY_OTHERS)
        codes = entry.codes

    value = x.value if type(x) is Pending else Value((Term(x.detach()),))
    term, is_doubled = x.term() if len(value.terms) > 1 else value.terms[0], value.is_doubled  # type: ignore[attr-defined]
    if value.margins:
        pairs = zip(windows, value.margins[-2::-2], strict=True)
        windows = [y._replace(before=y.before + margin) for y, margin in pairs]
    elif not is_doubled and all(y.taps == 1 and not (y.before or y.after) for y in windows):
        # Then the pixels that the stride passes over need no packing.
        index: Any = ..., *(slice(None, None, y.stride) for y in windows)
        term = term._replace(image=term.image[index])
        windows = [y._replace(stride=1) for y in windows]
    scope, image = open_scope(), term.image
    if scope is None:
        out = image.new_empty_strided(shape, strides_of(shape, call.is_last), dtype=dtype)
    else:
        out = memory.empty(shape, dtype)
    unresolved = image.new_empty(pixels, dtype=torch.uint8)
    # The kernel's axes are the height, depth and width.
    own, none = [(y.taps, y.stride, y.before, y.dilation) for y in windows], (1, 1, 0, 1)
    own = [own[1], own[0], own[2]] if len(own) == 3 else [own[0], none, (*own, none)[1]]
    widened = _native.convolution(
        isa, term.native(), is_doubled, capsule(codes.detach()),
        None if bias is None else capsule(bias.detach()), own, capsule(out), capsule(unresolved),
        LINEAR_NOISE_LIMITS[method.precision], machine.threads(),
    )  # fmt: skip
    if widened:
        _widen(call, out, unresolved)
    result = out if scope is None else Pending.of(Value((Term(out),)), call.is_last, scope)
    return Outcome(result, None, "cpu", isa, widened)


def _widen(call: _Checked, out: Tensor, unresolved: Tensor) -> None:
    """Multiplies the patches of these pixels again, in floats."""
    x = call.x.image() if type(call.x) is Pending else call.x.detach()
    if out.ndim == 5:
        flags = unresolved.view(len(out), out.shape[3], out.shape[2], -1).transpose(1, 2)
    else:
        flags = unresolved.view(len(out), *out.shape[2:])
    weight, axes = call.floats().detach().movedim(1, -1).flatten(1).float(), len(call.windows)
    for places in flags.nonzero().split(max(1, _MOST_GATHERED // weight.shape[1])):
        items, *starts = places.T.view(axes + 1, -1, *[1] * axes)
        indices, is_inside = [], torch.ones((), dtype=torch.bool, device="cpu")
        for axis, (start, window) in enumerate(zip(starts, call.windows, strict=True)):
            taps = torch.arange(window.taps, device="cpu").view(-1, *[1] * (axes - 1 - axis))
            at = start * window.stride + taps * window.dilation - window.before
            indices.append(at.clamp(0, x.shape[2 + axis] - 1))
            is_inside = is_inside & (indices[-1] == at)
        patches = x.movedim(1, -1)[items, *indices].where(is_inside[..., None], 0).flatten(1)
        with torch.autocast("cpu", enabled=False):
            bias = None if call.bias is None else call.bias.detach().float()
            rows = functional.linear(patches.float(), weight, bias)
        out.movedim(1, -1)[*places.T] = rows.to(out.dtype)


def _exact(call: _Checked) -> Tensor:
    margins = [y for x in call.windows[::-1] for y in (0, x.after - x.before)]
    x = functional.pad(plain(call.x), margins) if any(margins) else plain(call.x)
    _, stride, padding, _, dilation = zip(*call.windows, strict=True)
    tensors = (y if y is None else y.to(call.dtype) for y in (x, call.floats(), call.bias))
    with torch.autocast("cpu", enabled=False):
        return _IN_TORCH[len(stride) - 1](*tensors, stride, padding, dilation)  # type: ignore[no-any-return,call-overload]


def _unpacked(
    x: Tensor, weight: Tensor, bias: Any, form: Any, windows: Any, dtype: int
) -> _Checked:
    own = [Window(*windows[i : i + 5]) for i in range(0, len(windows), 5)]
    shape = _output_shape(x.shape, Form(*form).filters, own)
    return _Checked(x, weight, bias, Form(*form), own, shape, NUMBERED_DTYPES[dtype])


def _convolution(*arguments: Any) -> Tensor:
    call, (precision, backend, tag) = _unpacked(*arguments[:6]), arguments[6:]
    out = plain(_run(call, Method(precision, backend), caller_of(tag)))
    out, strides = _exact(call) if out is None else out, strides_of(call.shape, call.is_last)
    return (
        out if [*out.stride()] == strides else out.new_empty_strided(out.shape, strides).copy_(out)
    )


def _fake_convolution(*arguments: Any) -> Tensor:
    call = _unpacked(*arguments[:6])
    return call.x.new_empty_strided(
        call.shape, strides_of(call.shape, call.is_last), dtype=call.dtype
    )


_library.impl("convolution", _convolution, "CompositeExplicitAutograd")
torch.library.register_fake("attn8::convolution", _fake_convolution, lib=_library)
