"""Gives the modules of a model their sites, and wraps the few that need it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from attn8.intercept.site import Site
from attn8.intercept.source import Reading, is_torchs_own, read
from attn8.intercept.wrap import Wrapping, mark, site_of, unmark
from attn8.torch_private import is_compile_shell, without_compile_shells

SiteFor = Callable[[str], Site | None]

_DENOISERS = ("unet", "transformer", "controlnet", "denoiser")
# A TransformerEncoder zeroes its padding only if it sees no mode; its layers must not be fused.
_TORCH_ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


def cover(model: Any, site_for: SiteFor) -> None:
    """Replaces any earlier cover. A module whose name gives no site is left alone."""
    uncover(model)
    hook, roots = _transformers_hook(), denoisers(model)
    watched: dict[str, bool] = {}  # Whether a mode is on inside the module of this name.
    for name, module in named_modules(model):
        watched[name] = under_watch = watched.get(name.rpartition(".")[0], False)
        is_torchs = is_torchs_own(module)
        reading = Reading() if is_torchs else read(module)
        reading.names_sdpa |= isinstance(module, nn.MultiheadAttention)
        wraps = (
            name in roots
            or reading.may_call_sdpa
            or reading.writes_attention_out
            or isinstance(module, _TORCH_ENCODERS)
            # It lifts its parent's mode, which pays where there is more than a few ops.
            or (under_watch and not is_torchs and any(True for _ in module.children()))
        )
        site = site_for(name) if wraps or not is_torchs else None
        if site is None:
            continue
        wrapping = Wrapping(site, reading.may_call_sdpa, name in roots, hook=hook)
        if reading.writes_attention_out:
            wrapping.writes_out = type(module).__name__
            wrapping.only_writes_out = not (reading.may_call_sdpa or reading.asks_for_a_function)
        mark(module, wrapping, wraps)
        watched[name] = wrapping.watches if wraps else under_watch


def uncover(model: Any) -> None:
    for _, module in named_modules(model):
        unmark(module)
        if "_attn8_config" in vars(module):
            _restore_config(module)


@contextmanager
def covered(model: Any, site_for: SiteFor) -> Iterator[None]:
    """Puts back the cover that the model had."""
    before = {name: site_of(module) for name, module in named_modules(model)}
    try:
        cover(model, site_for)
        yield
    finally:
        cover(model, before.get)


def _transformers_hook() -> Callable[..., Any] | None:
    if "transformers.modeling_utils" not in sys.modules:
        return None
    from attn8.hosts.transformers.route import route

    return route


def _restore_config(module: nn.Module) -> None:
    """The first release gave an eager transformers model a renamed copy of its config."""
    original, current = vars(module).pop("_attn8_config"), vars(module)["config"]
    for name, setting in vars(current).items():
        is_the_name = isinstance(setting, str) and setting == "attn8_eager"
        if name not in type(current).sub_configs and not is_the_name:
            vars(original)[name] = setting
    vars(module)["config"] = original


def named_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that `apply` reaches, named as they are without torch.compile."""
    for prefix, root in denoisers(model).items():
        for name, module in root.named_modules(prefix=prefix):
            if not is_compile_shell(module):
                yield without_compile_shells(name), module


def denoisers(model: Any) -> dict[str, nn.Module]:
    """A pipeline's denoisers by name, or the model itself."""
    if isinstance(model, nn.Module):
        return {"": model}
    components = getattr(model, "components", None)
    if not isinstance(components, dict):
        if isinstance(inner := getattr(model, "model", None), nn.Module):
            return {"": inner}  # A transformers pipeline.
        raise TypeError(f"expected a torch.nn.Module or a pipeline, not {type(model).__name__}")
    modules = {name: part for name, part in components.items() if isinstance(part, nn.Module)}
    found = {
        name: part for name, part in modules.items() if any(word in name for word in _DENOISERS)
    }
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no unet or transformer; "
            f"pass one of its models instead: {', '.join(modules)}"
        )
    return found
