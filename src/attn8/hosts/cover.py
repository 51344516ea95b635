"""Gives the modules of a model their sites, and wraps the few that need it."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from attn8.dispatch.caller import Caller
from attn8.hosts import tabpfn, transformers
from attn8.hosts.estimators import networks
from attn8.intercept.gate import input_widths
from attn8.intercept.site import Site
from attn8.intercept.source import Reading, is_torchs_own, read
from attn8.intercept.wrap import Wrapping, mark, outline_of, site_of, unmark
from attn8.linear.layers import is_transposed, suited
from attn8.torch_private import is_compile_shell, without_compile_shells

SiteFor = Callable[[str], Site | None]

_DENOISERS = ("unet", "transformer", "controlnet", "denoiser")
# A TransformerEncoder zeroes its padding only if it sees no mode; its layers must not be fused.
_TORCH_ENCODERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)

_covering = threading.Lock()


def cover(model: Any, site_for: SiteFor, skip: Iterable[str] = ()) -> None:
    """Replaces any earlier cover. A module whose name gives no site is left alone.

    Modules that join the model later stay exact if their names match `skip`.
    """
    transformers.refuse_if_too_old(module for _, module in named_modules(model))
    uncover(model)
    tabpfn.register()
    for prefix, root in denoisers(model).items():
        _cover_tree(root, prefix, site_for)
        if wrapping := vars(next(_tree(root, prefix))[1]).get("_attn8"):
            wrapping.skip = tuple(skip)


def matches(name: str, pattern: str) -> bool:
    """Whether the glob names this module, or one around it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _cover_tree(root: nn.Module, prefix: str, site_for: SiteFor) -> None:
    hook, modules = _transformers_hook(), list(_tree(root, prefix))
    foreign: list[Site] = []
    linear_layers: set[str] | None = None
    watched: dict[str, bool] = {}  # Whether a mode is on inside the module of this name.
    for index, (name, module) in enumerate(modules):
        watched[name] = under_watch = watched.get(name.rpartition(".")[0], False)
        is_root, is_torchs = index == 0, is_torchs_own(module)
        site = site_for(name) if is_transposed(module) is not None else None
        if site is not None and site.linear:
            linear_layers = (
                suited(dict(modules), prefix) if linear_layers is None else linear_layers
            )
            if name in linear_layers and site.precision != "exact" and "forward" in vars(module):
                foreign.append(site)
            elif name in linear_layers and site.precision != "exact":
                mark(module, Wrapping(site, transposed=is_transposed(module)), wraps=True)
                continue
        if site is not None and site.precision == "exact" and not is_root and is_torchs:
            mark(module, Wrapping(site), wraps=False)  # It stays exact under any later name.
            continue
        has_children = any(True for _ in module.children())
        reading = Reading() if is_torchs else read(module)
        reading.names_sdpa |= isinstance(module, nn.MultiheadAttention)
        wraps = (
            is_root
            or reading.may_call_sdpa
            or reading.may_write_out
            or isinstance(module, _TORCH_ENCODERS)
            # It lifts its parent's mode, which pays where there is more than a few ops.
            or (under_watch and not is_torchs and has_children)
        )
        # An activation function's module may be one that every model of the process shares.
        is_bare = not (reading.asks_for_a_function or has_children or list(module.parameters()))
        site = site_for(name) if wraps or not (is_torchs or is_bare) else None
        if site is None:
            continue
        wrapping = vars(module).get("_attn8")  # Only a root that is running still has one.
        if wrapping is None:
            mark(module, wrapping := Wrapping(site, is_root=is_root, hook=hook), wraps)
        wrapping.watches, wrapping.asks = reading.may_call_sdpa, reading.asks_for_a_function
        wrapping.widths = input_widths(module) if reading.may_write_out else None
        if reading.writes_attention_out:
            wrapping.writes_out = type(module).__name__
            wrapping.only_writes_out = not (reading.may_call_sdpa or reading.asks_for_a_function)
        watched[name] = wrapping.watches if wraps else under_watch
    root = modules[0][1]
    if wrapping := vars(root).get("_attn8"):
        wrapping.outline, wrapping.cover_again = outline_of(root), cover_again
    for site in foreign:
        site.caller.notices.give("another library has replaced the forward of its linear layers")


def cover_again(root: nn.Module) -> None:
    """A module that has joined the model runs as the nearest one around it does."""
    own, skip = vars(root)["_attn8"].site, vars(root)["_attn8"].skip
    prefix = own.caller.name or ""
    with _covering:
        modules = dict(_tree(root, prefix))
        sites = {name: site for name, module in modules.items() if (site := site_of(module))}

        def site_for(name: str) -> Site:
            around = name
            while around and around not in sites:
                around = around.rpartition(".")[0]
            site = sites.get(around, own)
            if around == name:
                return site
            site = replace(site, caller=Caller(name, own.caller.notices))
            if any(matches(name, pattern) for pattern in skip):
                return Site("exact", site.backend, site.caller)
            is_linear = is_transposed(modules[name]) is not None
            return replace(site, precision="auto") if is_linear else site

        for module in list(modules.values())[1:]:
            unmark(module)
        _cover_tree(root, prefix, site_for)


def suited_linear_layers(model: Any) -> set[str]:
    trees = ((dict(_tree(root, prefix)), prefix) for prefix, root in denoisers(model).items())
    return {name for tree in trees for name in suited(*tree)}


def uncover(model: Any) -> None:
    for _, module in named_modules(model):
        unmark(module)
        if "_attn8_config" in vars(module):
            _restore_config(module)


@contextmanager
def covered(model: Any, site_for: SiteFor) -> Iterator[None]:
    """Puts back the cover that the model had."""
    before = {name: site_of(module) for name, module in named_modules(model)}
    marks = (vars(module).get("_attn8") for _, module in named_modules(model))
    skip = {pattern for each in marks if each for pattern in each.skip}
    try:
        cover(model, site_for)
        yield
    finally:
        cover(model, before.get, sorted(skip))


def _transformers_hook() -> Callable[..., Any] | None:
    if "transformers.modeling_utils" not in sys.modules:
        return None
    if transformers.is_supported():
        from attn8.hosts.transformers.route import route

        return route
    return None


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
        yield from _tree(root, prefix)


def _tree(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, module in root.named_modules(prefix=prefix):
        if not is_compile_shell(module):
            yield without_compile_shells(name), module


def denoisers(model: Any) -> dict[str, nn.Module]:
    """A pipeline's denoisers or an estimator's networks by name, or the model itself."""
    if isinstance(model, nn.Module):
        return {"": model}
    if (held := networks(model)) is not None:
        return held
    components = getattr(model, "components", None)
    if not isinstance(components, dict):
        if isinstance(inner := getattr(model, "model", None), nn.Module):
            return {"": inner}  # A transformers pipeline.
        raise TypeError(
            "expected a torch.nn.Module or a pipeline, or an estimator of TabPFN or TabICL, "
            f"not {type(model).__name__}"
        )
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
