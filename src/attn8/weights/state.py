"""A converted model's state dict, in which a coded weight is its bytes, or the floats it keeps."""

import copyreg
import functools
import re
import sys
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from attn8.spec.weight_format import looks_coded
from attn8.stored import BUILDERS, reduced
from attn8.torch_private import add_state_hooks, remove_state_hooks
from attn8.weights.coded import CodedWeight

_WITHIN_PEFT = re.compile(r"^base_model\.model\.|\.base_layer\.")


class _Hook:
    """For saving and for loading, which differ in their arguments."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        weights = module.named_parameters(prefix[:-1], recurse=False, remove_duplicate=False)
        for name, own in weights:
            if isinstance(value := state.get(name), Tensor):
                state[name] = (
                    _loaded(value, own, name) if len(rest) > 1 else _saved(value, module, name)
                )


def _saved(value: Tensor, module: nn.Module, name: str) -> Tensor:
    if type(value) is not CodedWeight or isinstance(value, nn.Parameter):
        return value
    # peft picks an adapter's file out of the state dict, and that is to fit the float model too.
    is_a_vocabulary = value.form.centred or isinstance(module, nn.Embedding)
    is_of_an_adapter = ".modules_to_save." in name or (
        is_a_vocabulary and _WITHIN_PEFT.search(name)
    )
    if is_of_an_adapter or value.history.floats is not None:
        return value.decoded()
    _teach_accelerate()
    return value.codes


def _loaded(value: Tensor, own: nn.Parameter, name: str) -> Tensor:
    if looks_coded(value) and own.is_floating_point() and own.ndim > 1:
        return CodedWeight.stored(value, own, name)  # type: ignore[no-any-return]
    is_new = type(own) is CodedWeight and own.history.floats is None
    if (
        is_new
        and type(value) is not CodedWeight
        and value.is_floating_point()
        and value.shape == own.shape
    ):
        # They owe nothing to the weight's earlier values, so this is no write to remember.
        return value if (coded := CodedWeight.of(value, own.form)) is None else coded  # type: ignore[attr-defined]
    return value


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
            value = CodedWeight.stored(value, own, name, is_trusted=True)
        return put(module, name, device, value, **rest)

    vars(putting)["takes_codes"] = True
    hooks.set_module_tensor_to_device = putting


BUILDERS["state hook"] = lambda _: _Hook()
copyreg.pickle(_Hook, lambda _: reduced("state hook", {}))
