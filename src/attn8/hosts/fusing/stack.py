"""Captures consecutive turns of a loop that only hands tensors from one fused block to the next."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from attn8.backends.cpu import _native
from attn8.blocks.capture import natives
from attn8.blocks.capture.proxies import target_of
from attn8.blocks.capture.reader import Reader
from attn8.blocks.capture.recorder import Recorder, Traced
from attn8.blocks.check import OTHER_CALLS
from attn8.blocks.compiled import Compiled
from attn8.blocks.errors import UnfusableError, failing_closed
from attn8.blocks.graph import Node, items_in, map_nest
from attn8.blocks.guards import CONSTANTS
from attn8.blocks.passes.join import joined, register_of
from attn8.blocks.run import Runner
from attn8.blocks.steps import Register, View
from attn8.dispatch.caller import Caller, Tally
from attn8.hosts import classify
from attn8.hosts.fusing import modules
from attn8.hosts.fusing.arguments import Arguments, transformers_host
from attn8.hosts.fusing.call import rehearsal, variant_for
from attn8.hosts.fusing.loops import Body
from attn8.hosts.fusing.variant import Variant
from attn8.hosts.fusing.variants import Variants
from attn8.hosts.patch import Target, Wrapper

_MORE_THAN_BLOCKS = "its loop does more than call fused blocks"


class LoopArguments(Arguments):
    """A loop's variables, and its items from this turn on."""

    __slots__ = ("items",)
    items: tuple[Any, ...]


class Stack(Variant):
    """Its result is the variables that its turns assign."""

    def __init__(
        self, body: Body, module: nn.Module, arguments: LoopArguments, variants: Variants
    ) -> None:
        calls = list[_Call]()

        def capture(recorder: Recorder) -> Compiled:
            self.turns = _Capture(recorder, arguments, calls).run(body, module)
            recorder.hidden = calls[0].hidden.args[0]
            operands = len(arguments.tensors) + 1 + len(recorder.bound)
            return Compiled(None, Runner(joined(recorder.graph, operands), recorder.hidden))

        self.turns = 1
        super().__init__(arguments, capture)
        calls = [] if self.reason else calls
        self._items = arguments.items[: self.turns]
        self.tally = Tally(blocks=[x.caller for x in calls])
        # Each block's test of its shapes. The place of a tensor that a block makes is its width.
        self._tests = [*dict.fromkeys((x.takes, x.places) for x in calls)]
        for call in calls:
            call.variants.relatives.add(variants)
            variants.relatives.add(call.variants)

    def suits(self, arguments: Any) -> bool:
        shapes = arguments.shapes
        for takes, places in self._tests:
            rows = shapes[self.hidden][:2]
            if not takes([shapes[x] if is_given else (*rows, x) for is_given, x in places]):
                return False
        is_same = _native.is_same(arguments.items[: self.turns], self._items)
        return is_same and super().suits(arguments)


class _Call(NamedTuple):
    """Of one block. Its tensors are the loop's own, or stand in for those of earlier blocks."""

    target: Target
    arguments: Arguments
    result: Any
    hidden: Node
    caller: Caller
    variants: Variants
    takes: Callable[[list[Any]], bool]
    places: tuple[tuple[bool, Any], ...]


class _Capture:
    def __init__(self, recorder: Recorder, arguments: LoopArguments, calls: list[_Call]) -> None:
        self._recorder, self._arguments, self._calls = recorder, arguments, calls
        self._tensors = dict(zip(recorder.inputs, arguments.tensors, strict=True))
        self._cache: Any = None
        self._nodes = len(recorder.graph.nodes)  # Any beyond these are the loop's own work.
        if arguments.cache is not None:
            self._cache = transformers_host().CacheProxy(arguments.cache, _refuse, recorder)

    def run(self, body: Body, module: nn.Module) -> int:
        """Takes as many turns as it can, and returns their number."""
        recorder, cache = self._recorder, self._cache

        def is_shown_as_is(x: Any) -> bool:
            return natives.is_pure(x) or (x is cache and x is not None)

        reader = Reader(recorder, module, is_shown_as_is, self._substitute)
        try:
            _, given = self._arguments.replaced(recorder.inputs, cache)
            first = {name: reader.show(x) for name, x in (given | {body.module: module}).items()}
            variables, turns = first, 0
            for item in self._arguments.items:
                if (after := self._turn(reader, body, item, variables, first)) is None:
                    break
                variables, turns = after, turns + 1
            if len(self._calls) < 2:
                _refuse()
            assigned = self._assigned(variables, first)
            recorder.graph.result = map_nest(self._exported, object, assigned)
        finally:
            reader.close()
            if cache is not None:
                vars(cache).clear()  # A guard may hold it, and must not keep the real one.
        self._rehearse(body, module, turns, assigned)
        return turns

    def _turn(self, reader: Reader, body: Body, item: Any, variables: Any, first: Any) -> Any:
        """The variables after it. None if it does more."""
        recorder, calls = self._recorder, self._calls
        kept = len(recorder.graph.nodes), len(recorder.bound), len(calls)
        reads = len(recorder.guards)
        try:
            with failing_closed():
                _require_plain(item, nn.Module)
                after = variables | reader.show(body.turn)(reader.show(item), variables)
                reader.finish()
                self._require_no_work()
                for x in self._assigned(after, first).values():
                    _require_plain(x, (nn.Module, Traced))
                    if any(map(reader.is_root, items_in(nn.Module, x))):
                        _refuse()
        except UnfusableError:
            del recorder.graph.nodes[kept[0] :], recorder.bound[kept[1] :], calls[kept[2] :]
            if len(calls) > 1:  # They stay right whatever becomes of this turn.
                recorder.guards.keep(reads)
            return None
        return after

    @staticmethod
    def _assigned(variables: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
        changed = (
            name for name, x in variables.items() if name not in first or x is not first[name]
        )
        return {name: target_of(variables[name]) for name in changed}

    def _exported(self, x: Any) -> Any:
        return self._recorder.bind(x) if isinstance(x, nn.Module) else self._recorder.exported(x)

    def _require_no_work(self) -> None:
        if len(self._recorder.graph.nodes) != self._nodes:
            _refuse()

    def _substitute(self, reader: Reader, function: Any) -> Callable[..., Any] | None:
        if type(function) is Wrapper:
            return functools.partial(self._call_block, reader, *function.args)
        return modules.substitute(reader, function)

    def _call_block(
        self, reader: Reader, patch: Any, target: Target, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._require_no_work()
        recorder, role, given = self._recorder, patch.role, target_of((args, kwargs))
        is_fused = role.is_block and role.kind != classify.ENCODER_LAYER and not patch.is_root
        if not is_fused or patch.handler is None or target.fixed is not None:
            _refuse()
        (
            reader.type_of(target.module()),
            reader.dict_of(target.module()),
        )  # The block's own omit them.
        arguments = Arguments(*self._real(given))
        variants, variant = variant_for(patch, target, arguments)
        recorder.guards.include(variant.guards)
        if variant.reason or not variant.programs.whole:
            _refuse()
        program, traced = (
            variant.programs.whole.program,
            {id(y): x for x, y in self._tensors.items()},
        )
        inputs = [traced[id(x)] for x in arguments.tensors]
        nodes = [x.node for x in inputs]
        hidden, like = nodes[variant.hidden], arguments.tensors[variant.hidden]
        if len(program.parts) > 1 or program.stages[0].sequence != Register(variant.hidden):
            _refuse()
        if self._calls and hidden.shape[:2] != self._calls[0].hidden.shape[:2]:
            _refuse()
        operands = (*nodes, recorder.cache, *map(recorder.bind, variant.bound))
        block = recorder.graph.add("block", program, operands)

        @functools.cache
        def result(x: Any) -> Traced:
            if type(x) is Register:
                return inputs[x.number]
            register, width = register_of(program, x), x.value.slot.width
            own = recorder.new(
                "item", block, register, shape=(*hidden.shape[:2], width), dtype=x.dtype
            )
            self._tensors[own] = torch.empty((), dtype=x.dtype, device="cpu").expand(
                *like.shape[:2], width
            )
            return own

        _require_plain(program.result, (Register, View))
        results = map_nest(result, (Register, View), program.result)
        places = tuple(
            (x.op == "input", x.args[0] if x.op == "input" else x.shape[2]) for x in nodes
        )
        caller = patch.handler.caller
        self._calls.append(
            _Call(
                target,
                arguments,
                self._real(results),
                hidden,
                caller,
                variants,
                variant.takes,
                places,
            )
        )
        self._nodes = len(recorder.graph.nodes)
        return reader.show(results)

    def _real(self, nest: Any) -> Any:
        def real(x: Any) -> Any:
            if x is self._cache:
                return self._arguments.cache
            return self._tensors[x] if type(x) is Traced else x

        return map_nest(real, object, nest)

    def _rehearse(self, body: Body, module: nn.Module, turns: int, assigned: Any) -> None:
        """Runs the real code on the real variables. It must make the very same calls."""
        calls = iter(self._calls)

        def answer(target: Target, args: Any, kwargs: dict[str, Any]) -> Any:
            call = next(calls, None)
            if not (
                call and target is call.target and _are_same((args, kwargs), call.arguments.given)
            ):
                raise UnfusableError(OTHER_CALLS)
            return call.result

        first = self._arguments.given[1] | {body.module: module}
        variables, rehearsal.answer = first, answer
        try:
            for item in self._arguments.items[:turns]:
                variables = variables | body.turn(item, variables)
        finally:
            rehearsal.answer = None
        wanted = first | self._real(assigned)
        if next(calls, None) or not _are_same(
            *(dict(sorted(x.items())) for x in (variables, wanted))
        ):
            raise UnfusableError(OTHER_CALLS)


def _refuse(*_: Any) -> NoReturn:
    raise UnfusableError(_MORE_THAN_BLOCKS)


def _require_plain(nest: Any, kinds: Any) -> None:
    """A list or a dict would be built anew, and someone else may hold it."""
    if type(nest) is tuple:
        for x in nest:
            _require_plain(x, kinds)
    elif type(nest) not in CONSTANTS and not issubclass(type(nest), kinds):
        _refuse()


def _are_same(first: Any, second: Any) -> bool:
    def flat(x: Any) -> Any:
        if type(x) is dict:
            return dict, *map(flat, x.items())
        return (type(x), *map(flat, x)) if type(x) in (tuple, list) else x

    return _native.is_same(flat(first), flat(second))
