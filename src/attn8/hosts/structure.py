"""Notices that a model's modules or their code have changed since they were read."""

from itertools import repeat
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

_registrations = [0]  # With any of these modules.
_parents: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
_forward_of = attrgetter("forward")


def _count_registration(parent: nn.Module, *_: Any) -> None:
    """Others do not count: a forward that slices a ModuleList makes a new one each time."""
    if id(parent) in _parents:
        _registrations[0] += 1


nn.modules.module.register_module_module_registration_hook(_count_registration)


class Structure:
    """Every forward pass asks, with cold caches, so the usual answer touches few objects."""

    def __init__(self, root: nn.Module, attending: list[nn.Module]) -> None:
        self._modules = list(root.modules())[1:]  # Less the root, which holds this object.
        _parents.update({id(module): module for module in (root, *self._modules)})
        self._attributes = [vars(module) for module in attending if module is not root]
        classes = {type(root), *map(type, self._modules)}
        self._classes = [cls for cls in classes if not cls.__module__.startswith("torch.")]
        self._forwards, self._registrations = self._read(), _registrations[0]

    def differs_from(self, root: nn.Module) -> bool:
        if self._registrations != _registrations[0]:
            if list(root.modules())[1:] != self._modules:
                return True
            self._registrations = _registrations[0]
        return self._read() != self._forwards

    def _read(self) -> list[Any]:
        own = map(dict.get, self._attributes, repeat("forward"))
        return [*map(_forward_of, self._classes), *own]
