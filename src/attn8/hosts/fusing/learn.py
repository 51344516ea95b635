"""Traces a block, and checks the result against the block's own code."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attn8.blocks import program
from attn8.blocks.run import Runner, Running, Weights
from attn8.blocks.steps import UnfusableError
from attn8.blocks.trace import FLOAT_LAYER, Tracer
from attn8.dispatch.caller import Caller
from attn8.dispatch.record import recorders
from attn8.hosts import torch_nn
from attn8.hosts.fusing.arguments import Arguments, transformers_host
from attn8.hosts.fusing.parts import Parts
from attn8.hosts.fusing.twin import Index, Twin
from attn8.spec.method import Method
from attn8.torch_private import tree_leaves
from attn8.weights.multiply import Product, multiply

# Of what a block adds to its input, by the size of its floats. Rounding flips a few codes.
_MOST_DIFFERENCE = {4: 0.03, 2: 0.2}
# Up to here, attention is a step of the one native call. It is too short for 8 bits.
_MOST_SHORT_TOKENS, _MOST_SHORT_ROWS = 15, 256


class Variant(NamedTuple):
    """A trace, and the sizes for which it holds."""

    takes: Callable[[list[Tensor]], bool]
    staged: Runner
    whole: Runner | None  # For few tokens.


def is_short(hidden: Tensor) -> bool:
    batch, tokens, _ = hidden.shape
    return tokens <= _MOST_SHORT_TOKENS and batch * tokens <= _MOST_SHORT_ROWS


def learn(block: nn.Module, parts: Parts, weights: Weights, arguments: Arguments) -> Variant:
    first = arguments.first
    if first is None or not all(x.numel() for x in arguments.tensors):
        raise UnfusableError("it takes no [batch, tokens, channels]")
    saved, recorders.open = recorders.open, ()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            tracer, result = _trace(block, parts, weights, arguments)
            given = tracer.items, result, tracer.registers
            staged = Runner(program.build(*given), first)
            own = program.build_whole(*given) if is_short(arguments.tensors[first]) else None
            whole = None if own is None else Runner(own, first)
            _check(block, parts, weights, arguments, [x for x in (staged, whole) if x])
            return Variant(tracer.shapes.test(), staged, whole)
    except UnfusableError:
        raise
    except Exception as error:  # Whatever it is, the block's own forward still runs.
        raise UnfusableError(f"tracing it raised {error!r:.150}") from error
    finally:
        recorders.open = saved


def _trace(
    block: nn.Module, parts: Parts, weights: Weights, arguments: Arguments
) -> tuple[Tracer, Any]:
    tracer, index = Tracer(), Index(parts.index, is_opaque=True)
    twin = Twin(block, index, tracer.weight)
    about = {name: (x.form.outputs, x.weight.dtype) for name, x in weights.layers.items()}

    def linear(name: str, x: Tensor) -> Tensor:
        if name not in about:
            raise UnfusableError(FLOAT_LAYER)
        return tracer.linear(name, x, *about[name])

    def within(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, tracer.module = tracer.module, name
        result = forward(*args, **kwargs)
        tracer.module = outer
        return result

    _replace_layers(twin, parts, linear)
    for name, module in twin.modules.items():
        if name in parts.handlers:
            twin.replace_forward(name, within, name, module.forward)
        if host := transformers_host():
            attend = functools.partial(host.trace_attention, tracer, module, name)
            vars(module)["_attn8_attend"] = attend
    args, kwargs = arguments.replaced(tracer.argument, _stand_in(arguments, index, tracer))
    before = twin.state()
    with tracer.tracing():
        result = twin.block.forward(*args, **kwargs)
    if twin.state() != before:
        raise UnfusableError("it keeps something in an attribute")
    return tracer, tracer.exported(result)


def _replace_layers(twin: Twin, parts: Parts, linear: Callable[[str, Tensor], Tensor]) -> None:
    def forward(name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        return linear(name, *args, *kwargs.values())

    for name, module in twin.modules.items():
        if torch_nn.is_plain_self_attention(module):
            twin.replace_forward(name, torch_nn.self_attention, module, name, linear)
        elif name in parts.layers:
            twin.replace_forward(name, forward, name)
        elif isinstance(module, nn.TransformerEncoderLayer) and name:
            raise UnfusableError("it holds an nn.TransformerEncoderLayer")
    if isinstance(twin.block, nn.TransformerEncoderLayer):
        twin.replace_forward("", torch_nn.unfused_encoder_layer, twin.block)


def _stand_in(arguments: Arguments, index: Index, tracer: Tracer | None) -> Any:
    if arguments.cache is None:
        return None
    keys = next((x.shape[3] for x in arguments.tensors if x.ndim == 4), None)
    return transformers_host().StandIn(arguments.cache, index, tracer, keys)


def _check(
    block: nn.Module, parts: Parts, weights: Weights, arguments: Arguments, runners: list[Runner]
) -> None:
    """With the same 8-bit layers on both sides, and on random hidden states."""
    generator, index = torch.Generator().manual_seed(0), Index(parts.index, is_opaque=False)
    tensors = [
        torch.empty_like(x).normal_(generator=generator)
        if x.ndim == 3 and x.is_floating_point()
        else x
        for x in arguments.tensors
    ]

    def linear(name: str, x: Tensor) -> Any:
        layer = weights.layers[name]
        product = Product(x, layer.weight, layer.bias, layer.transposed)
        return multiply(product, Method(layer.precision, "cpu"), Caller())

    twin, queue = Twin(block, index, lambda _, x: x), iter(tensors)
    _replace_layers(twin, parts, linear)
    args, kwargs = arguments.replaced(lambda _: next(queue), _stand_in(arguments, index, None))
    wanted = tree_leaves(twin.block.forward(*args, **kwargs))
    for runner in runners:
        running = Running(twin.modules, {}, parts.index, _stand_in(arguments, index, None))
        if runner.is_ready(tensors, running):
            results = tree_leaves(runner.run(tensors, weights, running, counts=False))
            start = tensors[arguments.first or 0]
            if not all(_agree(*pair, start) for pair in zip(results, wanted, strict=True)):
                raise UnfusableError("its native steps disagreed with its own code")


def _agree(got: Any, want: Any, start: Tensor) -> bool:
    if not isinstance(want, Tensor) or got is want:
        return bool(got is want or got == want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    share, rounding = _MOST_DIFFERENCE[start.itemsize], 2 * torch.finfo(start.dtype).eps
    got, want = got.float().nan_to_num(), want.float().nan_to_num()
    added = (want - start).norm() if want.shape == start.shape else want.norm()
    return bool((got - want).norm() <= share * min(added, want.norm()) + rounding * want.norm())
