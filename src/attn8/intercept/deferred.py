"""Tensors that are computed only if somebody reads them, and are plain tensors from then on."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from attn8.spec.stand_in import NEED_NO_VALUES, StandIn
from attn8.torch_private import (
    functions_disabled,
    outside_graphs,
    subclasses_disabled,
    take_over,
    tree_map,
)

BEFORE = object()  # Among a step's arguments, the result of the step before.


class Step(NamedTuple):
    """A call, with the autocast and inference mode that held when it was deferred."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: tuple[str, torch.dtype, bool]
    is_inference: bool

    @classmethod
    def now(cls, function: Any, args: Any, kwargs: dict[str, Any], device: str) -> "Step":
        autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        return cls(function, args, kwargs, autocast, torch.is_inference_mode_enabled())

    def __call__(self, before: Tensor | None) -> Tensor:
        args, kwargs = mapped(lambda x: before if x is BEFORE else x, self.args, self.kwargs)
        with torch.inference_mode(self.is_inference), torch.no_grad():  # noqa: SIM117
            with torch.autocast(*self.autocast):
                return self.function(*args, **kwargs)


class Aliases:
    """Tensors that may share the result of some steps. They become real together, so that a write
    reaches all.
    """

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self._steps, self._lock = steps, threading.RLock()
        self._members: list[weakref.ref[Deferred]] = []

    def take(self, member: "Deferred") -> None:
        member.aliases = self
        self._members.append(weakref.ref(member))

    def living(self) -> list["Deferred"]:
        return [member for reference in self._members if (member := reference()) is not None]

    def compute(self) -> None:
        """Once, in whichever thread asks first."""
        with self._lock, functions_disabled():
            if not (members := self.living()):
                return
            shared: Any = functools.reduce(lambda x, step: step(x), self._steps, None)
            made: dict[int, Tensor] = {}
            results = []
            for member in members:
                x = shared
                for step in member.steps[len(self._steps) :]:
                    if id(step) not in made:
                        made[id(step)] = step(x)
                    x = made[id(step)]
                results.append((member, x))
            for member, x in results:
                take_over(member, x)
            self._members.clear()


class Deferred(StandIn):
    steps: tuple[Step, ...]
    aliases: Aliases

    @classmethod
    def of(
        cls, steps: tuple[Step, ...], shape: Any, like: Tensor, aliases: Aliases | None = None
    ) -> Self:
        self: Self = cls(shape, like)
        self.steps = steps
        (aliases or Aliases(steps)).take(self)
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEED_NO_VALUES:
            with subclasses_disabled():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*tree_map(computed, args), **tree_map(computed, kwargs or {}))


def mapped(change: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Reaches into a list of operands, as einsum takes one."""

    def reach(x: Any) -> Any:
        return [*map(change, x)] if type(x) in (list, tuple) else change(x)

    return tuple(map(reach, args)), {name: reach(x) for name, x in kwargs.items()}


def computed(x: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _computed_outside_graphs(x)
    return _computed(x)


def _computed(x: Any) -> Any:
    if isinstance(x, Deferred) and (aliases := vars(x).get("aliases")):
        aliases.compute()
    return vars(x).get("became", x) if isinstance(x, Deferred) else x


_computed_outside_graphs = outside_graphs(_computed)
