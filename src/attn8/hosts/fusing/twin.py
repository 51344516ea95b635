"""A copy of a block's modules, on which its code can run without touching the model."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from attn8.blocks.guards import attributes
from attn8.blocks.steps import UnfusableError
from attn8.hosts.fusing.parts import INDEX
from attn8.torch_private import children_by_name, empty_module, tensors_by_name


class Index:
    """A block's place in its cache. Code that only hands it on is the same for every block."""

    def __init__(self, value: Any, is_opaque: bool) -> None:
        self.value, self._is_opaque = value, is_opaque

    @property
    def shown(self) -> Any:
        return self if self._is_opaque else self.value

    def require(self, index: Any) -> None:
        if index is not self and not (
            type(index) is int and index == self.value and not self._is_opaque
        ):
            raise UnfusableError("it uses another layer's cache")

    def __eq__(self, _: object) -> bool:
        raise UnfusableError("it depends on its index")

    def __bool__(self) -> bool:
        raise UnfusableError("it depends on its index")


class Twin:
    def __init__(
        self, block: nn.Module, index: Index, tensor_for: Callable[[str, Tensor], Tensor]
    ) -> None:
        self.modules: dict[str, Any] = {}
        self._index, self._tensor_for = index, tensor_for
        self.block = self._copy(block, "")
        self._before: list[Any] = []

    def _copy(self, module: nn.Module, name: str) -> nn.Module:
        twin = self.modules[name] = empty_module(type(module))
        for key, value in attributes(module).items():
            vars(twin)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
        if vars(twin).get(INDEX) is not None:
            vars(twin)[INDEX] = self._index.shown
        for table, own in zip(tensors_by_name(twin), tensors_by_name(module), strict=True):
            for key, x in own.items():
                table[key] = None if x is None else self._tensor_for(f"{name}.{key}".lstrip("."), x)
        for key, child in children_by_name(module).items():
            inner = f"{name}.{key}".lstrip(".")
            children_by_name(twin)[key] = None if child is None else self._copy(child, inner)
        return twin

    def replace_forward(self, name: str, function: Callable[..., Any], *given: Any) -> None:
        vars(self.modules[name])["forward"] = functools.partial(function, *given)

    def state(self) -> list[Any]:
        """The identities of all that its modules hold."""
        tables = [x for own in self.modules.values() for x in (vars(own), *tensors_by_name(own))]
        values = [x for table in tables for x in table.values()]
        items = [
            y
            for x in values
            if isinstance(x, dict | list | set)
            for y in (x.values() if isinstance(x, dict) else x)
        ]
        self._before += values + items  # So that no identity is used again.
        return [*map(id, values + items)]
