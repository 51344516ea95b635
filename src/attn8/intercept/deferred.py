"""Tensors that are computed only if somebody reads them, and are plain tensors from then on."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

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


class Computation:
    """Gives some deferred tensors their values, once, in whichever thread asks first."""

    def __init__(self) -> None:
        self._lock, self._is_done = threading.RLock(), False

    def results(self) -> list[tuple["Deferred", Tensor]]:
        raise NotImplementedError

    def finish(self) -> None:
        with self._lock, functions_disabled():
            if not self._is_done:
                for deferred, result in self.results():
                    take_over(deferred, result)
                self._is_done = True


class Deferred(StandIn):
    computation: Computation

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEED_NO_VALUES:
            with subclasses_disabled():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*tree_map(computed, args), **tree_map(computed, kwargs or {}))


class _Call(Computation):
    def __init__(self, tensor: Deferred, compute: Callable[[], Tensor]) -> None:
        super().__init__()
        self._tensor, self._compute = weakref.ref(tensor), compute

    def results(self) -> list[tuple[Deferred, Tensor]]:
        tensor = self._tensor()
        return [] if tensor is None else [(tensor, self._compute())]


def on_demand(compute: Callable[[], Tensor], shape: tuple[int, ...], like: Tensor) -> Tensor:
    """The result of a function, which runs under the autocast and inference mode that hold now."""
    tensor: Deferred = Deferred(shape, like)
    device = like.device.type
    autocast = torch.autocast(
        device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    )
    mode = torch.inference_mode(torch.is_inference_mode_enabled())
    tensor.computation = _Call(tensor, mode(torch.no_grad()(autocast(compute))))
    return tensor


def computed(x: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _computed_outside_graphs(x)
    return _computed(x)


def _computed(x: Any) -> Any:
    if isinstance(x, Deferred) and (computation := vars(x).get("computation")):
        computation.finish()
    return x


_computed_outside_graphs = outside_graphs(_computed)
