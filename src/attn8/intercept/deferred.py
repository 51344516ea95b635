"""Tensors that are computed only if somebody reads them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attn8.torch_private import (
    functions_disabled,
    subclasses_disabled,
    tensor_without_data,
    tree_map,
)

_PROPERTIES = "shape ndim dtype device layout requires_grad is_cpu is_cuda is_nested"
NEED_NO_VALUES = frozenset(
    [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__]
    + [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
)


class Deferred(Tensor):
    real_tensor: Tensor | None = None  # Once it is there, every use goes to it.

    def __new__(cls, shape: tuple[int, ...], like: Tensor) -> Any:
        return tensor_without_data(cls, shape, like)

    def make_real(self) -> None:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NEED_NO_VALUES and args[0].real_tensor is None:
            with subclasses_disabled():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*tree_map(computed, args), **tree_map(computed, kwargs or {}))


class OnDemand(Deferred):
    """The result of a function, which runs under the autocast that holds now."""

    _compute: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor], shape: tuple[int, ...], like: Tensor) -> "OnDemand":
        self: OnDemand = cls(shape, like)
        device = like.device.type
        autocast = torch.autocast(
            device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        )
        self._compute = torch.no_grad()(autocast(compute))
        return self

    def make_real(self) -> None:
        with functions_disabled():
            self.real_tensor = self._compute()


def computed(x: Any) -> Any:
    if not isinstance(x, Deferred):
        return x
    if x.real_tensor is None:
        x.make_real()
    return x.real_tensor
