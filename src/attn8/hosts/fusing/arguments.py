"""The arguments of a block's call: what a trace may depend on, and stand-ins for them."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from attn8.blocks.steps import UnfusableError
from attn8.blocks.trace import PLAIN
from attn8.dispatch.decide import GRADIENTS
from attn8.torch_private import tree_map

_HOST = "attn8.hosts.transformers.blocks"


def transformers_host() -> Any:
    """None until transformers is in use."""
    if _HOST not in sys.modules and "attn8.hosts.transformers.route" in sys.modules:
        import attn8.hosts.transformers.blocks  # noqa: F401
    return sys.modules.get(_HOST)


class Arguments:
    __slots__ = ("_index", "cache", "given", "signature", "tensors")

    def __init__(self, args: Any, kwargs: dict[str, Any], index: Any) -> None:
        """`index` is the block's place in a cache."""
        self.given, self._index = (args, kwargs), index
        self.tensors: list[Tensor] = []
        self.cache: Any = None
        self.signature = (*kwargs, *self._read((*args, *kwargs.values())))

    def _read(self, items: Iterable[Any]) -> list[Any]:
        found: list[Any] = []
        for x in items:
            kind = type(x)
            if kind is Tensor or kind is nn.Parameter:
                if not x.is_cpu or x.is_nested or x.is_neg():
                    raise UnfusableError("an argument is not a plain tensor on the CPU")
                if x.requires_grad and torch.is_grad_enabled():
                    raise UnfusableError(GRADIENTS)
                self.tensors.append(x)
                found += x.shape, x.dtype
            elif kind in PLAIN:
                found += kind, x
            elif kind is tuple or kind is list:
                found += kind, len(x), *self._read(x)
            elif (
                self.cache is None
                and (host := transformers_host())
                and (own := host.describe_cache(x, self._index))
            ):
                self.cache = x
                found.append(own)
            else:
                raise UnfusableError(f"it takes a {kind.__name__}")
        return found

    @property
    def rough_signature(self) -> tuple[Any, ...]:
        """In which all sizes above one are the same."""
        return tuple(
            tuple(min(size, 2) for size in x) if type(x) is torch.Size else x
            for x in self.signature
        )

    @property
    def first(self) -> int | None:
        """The place of the hidden states among the tensors."""
        return next((index for index, x in enumerate(self.tensors) if x.ndim == 3), None)

    def replaced(self, tensor_for: Callable[[Tensor], Tensor], cache: Any) -> Any:
        def replace(x: Any) -> Any:
            return tensor_for(x) if isinstance(x, Tensor) else x if type(x) in PLAIN else cache

        return tree_map(replace, self.given)
