"""Finds a plan's layers in a model, which a wrapper may have renamed, and knows their weights."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from attn8.weights.layers import is_transposed

Modules = Mapping[str, nn.Module]

# PEFT moves a layer to base_layer, and puts its adapters beside that.
_MOVED = re.compile(r"\.base_layer(?=\.|$)")
_ADAPTER = re.compile(r"(^|\.)(lora_\w+|ia3_l|modules_to_save)(\.|$)")
_SAMPLED_WEIGHTS = 4
_MOST_ROUNDING = 0.01  # Above bfloat16's.


def layers_like(names: Iterable[str], modules: Modules) -> list[str]:
    classes = {type(modules[name]) for name in names if name in modules}
    return [name for name, module in modules.items() if type(module) in classes]


def locate(planned: Iterable[str], modules: Modules) -> dict[str, str]:
    """The model's name for each planned layer. They must be all its modules of their classes."""
    planned = list(planned)
    # A moved layer comes after the wrapper that has its old name, and so wins.
    own = {_MOVED.sub("", name): name for name in modules}
    names = {name: _MOVED.sub("", name) for name in planned}
    needed = [x for x in names.values() if not _ADAPTER.search(x)]
    old, new = _prefixes(needed, own)
    found = {name: new + x.removeprefix(old) for name, x in names.items()}
    absent = [name for name, x in found.items() if x not in own and not _ADAPTER.search(x)]
    found = {name: own[x] for name, x in found.items() if x in own}

    def is_the_wrappers(name: str) -> bool:
        is_added = bool(_ADAPTER.search(name)) or not name.startswith(new)
        return is_added and is_transposed(modules[name]) is not None

    taken = set(found.values())
    unplanned = [x for x in layers_like(taken, modules) if not (x in taken or is_the_wrappers(x))]
    differences = [
        f"{label}: {', '.join(map(repr, missing))}"
        for label, missing in (("not in the model", absent), ("not in the plan", unplanned))
        if missing
    ]
    if differences:
        raise ValueError(
            f"the plan does not fit this model ({'; '.join(differences)}); calibrate it again"
        )
    return found


def _prefixes(planned: list[str], own: Mapping[str, str]) -> tuple[str, str]:
    """What to take from the front of the plan's names, and what to put there."""
    if all(name in own for name in planned):
        return "", ""
    parts = planned[0].split(".")
    for depth in range(len(parts)):
        old, rest = "".join(f"{x}." for x in parts[:depth]), ".".join(parts[depth:])
        # Without its numbered block, a name would match in any model.
        if depth and not (re.search(r"\.\d", rest) and all(x.startswith(old) for x in planned)):
            break
        for new in (x.removesuffix(rest) for x in own if f".{x}".endswith(f".{rest}")):
            if all(new + name.removeprefix(old) in own for name in planned):
                return old, new
    return "", ""


def sample_weights(module: nn.Module) -> list[float]:
    """A few from its first matrix, by which to know it again in any dtype."""
    for name, x in module.named_parameters():
        is_usable = type(x) is nn.Parameter and not x.is_meta and x.is_floating_point()
        if is_usable and x.ndim > 1 and x.numel() and not _ADAPTER.search(name):
            places = torch.arange(_SAMPLED_WEIGHTS) * (x.numel() - 1) // (_SAMPLED_WEIGHTS - 1)
            sample = x.detach().flatten()[places].double().nan_to_num(0, 0, 0)
            return [float(f"{weight:.4g}") for weight in sample.tolist()]
    return []


def has_other_weights(stored: list[float], module: nn.Module) -> bool:
    found = sample_weights(module)
    if len(found) != len(stored):
        return False
    got, want = torch.tensor(found), torch.tensor(stored)
    return bool((got - want).norm() > _MOST_ROUNDING * want.norm())
