"""A converted model's state dict, in which each coded weight is its plain bytes."""

import copyreg
import functools
import sys
from operator import attrgetter
from typing import Any

from torch import nn

from attn8.stored import BUILDERS, reduced
from attn8.torch_private import add_state_hooks, remove_state_hooks
from attn8.weights.coded import CodedWeight
from attn8.weights.format import looks_coded


class _Hook:
    """For saving and for loading, which differ in their arguments."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in module.named_parameters(
            prefix[:-1], recurse=False, remove_duplicate=False
        ):
            value = state.get(name)
            if len(rest) > 1 and type(own) is CodedWeight and looks_coded(value):
                state[name] = CodedWeight.stored(value, own, name)
            elif (
                len(rest) == 1
                and type(value) is CodedWeight
                and not isinstance(value, nn.Parameter)
            ):
                state[name] = value.codes
                _teach_accelerate()


def add_hooks(module: nn.Module) -> None:
    remove_hooks(module)
    add_state_hooks(module, _Hook())


def remove_hooks(module: nn.Module) -> None:
    remove_state_hooks(module, _Hook)


def _teach_accelerate() -> None:
    """It offloads a model to its state dict, and would refuse to put those bytes back."""
    hooks: Any = sys.modules.get("accelerate.hooks")
    if hooks is None or hasattr(put := hooks.set_module_tensor_to_device, "takes_codes"):
        return

    @functools.wraps(put)
    def putting(module: nn.Module, name: str, device: Any, value: Any = None, **rest: Any) -> Any:
        if looks_coded(value) and type(own := attrgetter(name)(module)) is CodedWeight:
            value = CodedWeight.stored(value, own, name)
        return put(module, name, device, value, **rest)

    vars(putting)["takes_codes"] = True
    hooks.set_module_tensor_to_device = putting


BUILDERS["state hook"] = lambda _: _Hook()
copyreg.pickle(_Hook, lambda _: reduced("state hook", {}))
