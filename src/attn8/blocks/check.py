"""Compares a capture with a run of the block's real code, on small real tensors.

Every block must make the very calls that its graph has, so no weight can hide a difference. The
first block of a graph also computes, on random weights, and its programs must give the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attn8.blocks import probes
from attn8.blocks.capture import host_calls, natives, operators
from attn8.blocks.capture.recorder import Recorder, Rule, Scope, Traced
from attn8.blocks.capture.sizes import FixedSizes, evaluated
from attn8.blocks.compiled import Compiled
from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import items_in, map_nest
from attn8.blocks.guards import Guards
from attn8.torch_private import functions_disabled

OTHER_CALLS = "its code does something else on real tensors than when it is captured"
OTHER_RESULT = "its native steps disagreed with its own code"
# Of what a block adds to its input: in float32, and with 16-bit floats or 8-bit products.
_MOST_DIFFERENCE, _MOST_ROUNDED_DIFFERENCE = 0.002, 0.2
_MOST_EXACT_TOKENS = 64  # Beyond them, multiplying each with the floats takes too long.


class Replay(TorchFunctionMode):
    """Records the calls that code makes on real tensors. Unless it computes, results are empty."""

    def __init__(self, captured: Recorder, computes: bool) -> None:
        symbolic = [x.node.shape for x in captured.inputs]
        self.sizes = captured.sizes.probe(symbolic)
        shapes = [[evaluated(dim, self.sizes) for dim in shape] for shape in symbolic]
        self.tensors = [*map(probes.argument, captured.inputs, shapes, range(len(shapes)))]
        self.recorder = Recorder(FixedSizes(self.sizes), Guards(), self.tensors)
        matrices = [captured.value_of(x.args[1]) for x in captured.graph.nodes if x.op == "linear"]
        self.recorder.scope = Scope(None, dict.fromkeys(map(id, matrices), probes.SETTING))
        self._computes, self.stand_ins = computes, probes.weights_for(captured) if computes else {}
        self._known = {
            id(x): (x, y) for x, y in zip(self.tensors, self.recorder.inputs, strict=True)
        }

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (rule := operators.rule_for(func)) is not None:
            return self._run(rule, func, args, kwargs or {})
        if not (natives.is_a_fact(func) or natives.is_pure(func)):
            raise UnfusableError(OTHER_CALLS)
        return func(*args, **(kwargs or {}))

    def apply(self, rule: Rule, *args: Any) -> Any:
        """Records one of the host's calls."""
        with functions_disabled():
            return self._run(rule, None, args, {})

    def traced(self, nest: Any) -> Any:
        return map_nest(lambda x: self._known.get(id(x), (x, x))[1], Tensor, nest)

    def with_stand_ins(self, nest: Any) -> Any:
        return map_nest(lambda x: self.stand_ins.get(id(x), x), Tensor, nest)

    def _run(self, rule: Rule, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traced = operators.record(self.recorder, rule, func or rule, *self.traced((args, kwargs)))
        results = traced if type(traced) is tuple else (traced,)
        if not self._computes or traced is None:
            outs = [_empty(x) for x in results]
        else:
            given = self.with_stand_ins((args, kwargs))
            out = (func or functools.partial(_HOST_CALLS[rule], results))(*given[0], **given[1])
            outs = list(out) if type(traced) is tuple else [out]
        arguments = {id(self.traced(x)): x for x in items_in(Tensor, (args, kwargs))}
        for place, (own, out) in enumerate(zip(results, outs, strict=True)):
            if id(own) in arguments:
                outs[place] = arguments[id(own)]
            elif own is not None:
                if (out.shape, out.dtype) != (own.node.shape, own.node.dtype):
                    raise UnfusableError(OTHER_CALLS)
                self._known[id(out)] = out, own
        return tuple(outs) if type(traced) is tuple else outs[0]


def _empty(x: Any) -> Any:
    if type(x) is not Traced:
        return x
    return torch.empty(x.node.shape, dtype=x.node.dtype, device="cpu")  # type: ignore[arg-type]


def _update_cache(results: Any, _: Any, *arguments: Any) -> Any:
    return probes.ProbeLayer([x.node for x in results]).update(None, *arguments)


def _attend(_: Any, host: host_calls.HostAttention, *arguments: Any) -> Any:
    function = host.function if host.meaning else probes.attention
    return function(*arguments[:4], **arguments[4])


_HOST_CALLS: dict[Rule, Callable[..., Any]] = {
    host_calls.update_cache: _update_cache,
    host_calls.read_cache: lambda results, *_: probes.ProbeLayer([x.node for x in results]).read(
        None
    ),
    host_calls.attend: _attend,
}


def check(captured: Recorder, run: Callable[[Replay], Any], programs: Compiled | None) -> None:
    """`run` calls the real code on the replay's tensors. A graph's first block has programs."""
    replay = Replay(captured, computes=programs is not None)
    wanted = run(replay)
    real = replay.recorder
    real.graph.result = real.exported(replay.traced(wanted))
    lines = captured.graph.lines(lambda dim: evaluated(dim, replay.sizes))
    if lines != real.graph.lines() or _places(captured) != _places(real):
        raise UnfusableError(OTHER_CALLS)
    if programs is not None:
        _compare(programs, replay, replay.with_stand_ins(wanted))


def _places(recorder: Recorder) -> list[Any]:
    """Which weights it reads, and which layers of the cache."""
    nodes = recorder.graph.nodes
    weights = [id(recorder.value_of(x)) for x in nodes if x.op == "bound" and x.dtype]
    return [*weights, *(recorder.value_of(x.args[0]) for x in nodes if x.op.endswith("_cache"))]


def _compare(programs: Compiled, replay: Replay, wanted: Any) -> None:
    hidden = replay.tensors[replay.recorder.hidden]
    is_small = hidden.shape[:2].numel() <= _MOST_EXACT_TOKENS
    operands = [*replay.tensors, None, *probes.bound_for(replay.recorder, replay.stand_ins)]
    weights = probes.native_weights(operands, programs.stages, is_small)
    dtypes = {node.dtype for node in replay.recorder.graph.nodes}
    is_exact = is_small and dtypes.isdisjoint([torch.bfloat16, torch.float16])
    share = _MOST_DIFFERENCE if is_exact else _MOST_ROUNDED_DIFFERENCE
    for runner in filter(None, programs):
        registers: Any = runner.with_cache(operands)
        got = items_in(Tensor, runner.run(registers, weights, is_counted=False))
        for pair in zip(got, items_in(Tensor, wanted), strict=True):
            if not _agree(*pair, hidden, share):
                raise UnfusableError(OTHER_RESULT)


def _agree(got: Tensor, want: Tensor, start: Tensor, share: float) -> bool:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    got, want = got.float().nan_to_num(), want.float().nan_to_num()
    added = (want - start).norm() if want.shape == start.shape else want.norm()
    rounding = 2 * torch.finfo(start.dtype).eps * want.norm()
    return bool((got - want).norm() <= share * min(added, want.norm()) + rounding)
