"""The arguments of a block's call: what a capture may depend on, and stand-ins for them."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import map_nest
from attn8.blocks.guards import CONSTANTS
from attn8.dispatch.decide import GRADIENTS

_HOST = "attn8.hosts.transformers.blocks"


def transformers_host() -> Any:
    """None until transformers is in use."""
    if _HOST not in sys.modules and "attn8.hosts.transformers.route" in sys.modules:
        import attn8.hosts.transformers.blocks  # noqa: F401
    return sys.modules.get(_HOST)


class Arguments:
    __slots__ = ("_places", "cache", "given", "shapes", "signature", "tensors")

    def __init__(self, args: Any, kwargs: dict[str, Any]) -> None:
        if kwargs and (host := transformers_host()):
            kwargs = host.with_indices_withheld(kwargs)
        self.given = args, kwargs
        self.tensors: list[Tensor] = []  # Each only once.
        self.shapes: list[torch.Size] = []
        self.cache: Any = None
        self._places: dict[int, int] = {}
        # All but the tensors' sizes and values, and what the cache holds.
        self.signature = (*kwargs, *self._read((*args, *kwargs.values())))

    def _read(self, items: Iterable[Any]) -> list[Any]:
        found: list[Any] = []
        for x in items:
            kind = type(x)
            if kind is Tensor or kind is nn.Parameter:
                if not x.is_cpu or x.is_nested or x.is_neg() or x.layout is not torch.strided:
                    raise UnfusableError("an argument is not a plain tensor on the CPU")
                if x.requires_grad and torch.is_grad_enabled():
                    raise UnfusableError(GRADIENTS)
                if 0 in (shape := x.shape):
                    raise UnfusableError("an argument is empty")
                place = self._places.setdefault(id(x), len(self.tensors))
                if place == len(self.tensors):
                    self.tensors.append(x)
                    self.shapes.append(shape)
                found += kind, place, len(shape), x.dtype
            elif kind in CONSTANTS:
                found += kind, x
            elif kind is tuple or kind is list:
                found += kind, len(x), *self._read(x)
            elif kind is dict:
                found += kind, len(x), *self._read(x), *self._read(x.values())
            elif self.cache is None and (host := transformers_host()) and host.is_a_cache(x):
                self.cache = x
                found.append(kind)
            else:
                raise UnfusableError(f"it takes a {kind.__name__}")
        return found

    def replaced(self, tensors: list[Any], cache: Any) -> Any:
        def replace(x: Any) -> Any:
            if isinstance(x, Tensor):
                return tensors[self._places[id(x)]]
            return x if type(x) in CONSTANTS else cache

        return map_nest(replace, object, self.given)
