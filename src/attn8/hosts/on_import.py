"""What attn8 tells other libraries once they are loaded, without loading any of them."""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

from attn8.hosts.convert import METHOD
from attn8.torch_private import SUBCLASS_UNWRAPPING
from attn8.weights.coded import CodedWeight


def _announce_checkpoints(host: str, registry: ModuleType) -> None:
    class Attn8Config:
        """Stands for the real one, until a checkpoint needs it."""

        @staticmethod
        def from_dict(*args: Any, **kwargs: Any) -> Any:
            real = importlib.import_module(f"attn8.integrations.{host}").Attn8Config
            return real.from_dict(*args, **kwargs)

    for table in (registry.AUTO_QUANTIZATION_CONFIG_MAPPING, registry.AUTO_QUANTIZER_MAPPING):
        table.setdefault(METHOD, Attn8Config)


def _freeze_before_unwrapping(home: ModuleType) -> None:
    """Export makes a parameter of a weight's bytes, in its own copy of the model."""
    unwrap = getattr(home, SUBCLASS_UNWRAPPING[1])

    @functools.wraps(unwrap)
    def freeze_and_unwrap(module: nn.Module) -> Any:
        for name, x in [*module.named_parameters(recurse=False, remove_duplicate=False)]:
            if type(x) is CodedWeight and x.requires_grad:  # Bytes can have no gradient.
                setattr(module, name, nn.Parameter(x, requires_grad=False))
        return unwrap(module)

    setattr(home, SUBCLASS_UNWRAPPING[1], freeze_and_unwrap)


_ACTIONS: dict[str, Callable[[ModuleType], None]] = {
    "transformers.quantizers.auto": functools.partial(_announce_checkpoints, "transformers"),
    "diffusers.quantizers.auto": functools.partial(_announce_checkpoints, "diffusers"),
    SUBCLASS_UNWRAPPING[0]: _freeze_before_unwrapping,
}


class _Finder:
    """Has Python find those modules as ever, and acts once one has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _ACTIONS:
            return None
        others = (x for x in sys.meta_path if type(x) is not _Finder and hasattr(x, "find_spec"))
        spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _ACTIONS[module.__name__](module)


for _name in _ACTIONS.keys() & sys.modules.keys():
    _ACTIONS[_name](sys.modules[_name])
sys.meta_path.insert(0, _Finder())
