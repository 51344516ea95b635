"""A tensor that is computed only if somebody reads it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from attn8.torch_private import subclasses_disabled, tensor_without_data, tree_map

_NEED_NO_VALUES = (
    torch.Tensor.size,
    torch.Tensor.dim,
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
)


class Deferred(torch.Tensor):
    compute: Callable[[], torch.Tensor]

    def __new__(
        cls, compute: Callable[[], torch.Tensor], shape: tuple[int, ...], like: torch.Tensor
    ) -> "Deferred":
        self: Deferred = tensor_without_data(cls, shape, like)
        device = like.device.type
        autocast = torch.autocast(
            device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        )
        self.compute = functools.cache(torch.no_grad()(autocast(compute)))
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            with subclasses_disabled():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*tree_map(_computed, args), **tree_map(_computed, kwargs or {}))


def _computed(x: Any) -> Any:
    return x.compute() if type(x) is Deferred else x
