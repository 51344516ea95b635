"""Finds the modules of a model, a pipeline or an estimator."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from attn8.hosts.patch import handler_of
from attn8.hosts.tabular.libraries import networks
from attn8.torch_private import is_compile_shell, without_compile_shells
from attn8.weights.coded import CodedWeight
from attn8.weights.layers import suited

_DENOISERS = ("unet", "transformer", "controlnet", "denoiser")
_AUTOENCODERS = ("vae", "movq", "vqgan")


def named_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that `apply` reaches, named as they are without torch.compile."""
    for prefix, root in roots(model).items():
        yield from tree(root, prefix)


def tree(root: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, module in root.named_modules(prefix=prefix):
        if not is_compile_shell(module):
            yield without_compile_shells(name), module


def suited_linear_layers(model: Any) -> set[str]:
    trees = ((dict(tree(root, prefix)), prefix) for prefix, root in roots(model).items())
    return {name for each in trees for name in suited(*each)}


def is_a_denoiser(component: str) -> bool:
    return any(word in component for word in _DENOISERS)


def is_an_autoencoder(component: str) -> bool:
    return any(word in component for word in _AUTOENCODERS)


class _Roots(NamedTuple):
    roots: dict[str, nn.Module]


def fixed(model: Any) -> Any:
    """Stands for it with the roots that it has now."""
    return _Roots(roots(model))


def with_autoencoders(model: Any) -> Any:
    """Stands for a pipeline in all functions that take a model, and has its VAE among the roots."""
    found = roots(model)
    if isinstance(model, nn.Module) or not isinstance(getattr(model, "components", None), dict):
        return model
    parts = model.components.items()
    return _Roots(
        found
        | {name: x for name, x in parts if isinstance(x, nn.Module) and is_an_autoencoder(name)}
    )


def _is_reached(name: str, autoencoder: nn.Module) -> bool:
    """Whether `convolutions=True` has brought it in, by this name or with its codes."""
    if (handler := handler_of(autoencoder)) and handler.caller.name == name:
        return True
    weights: Iterator[Any] = autoencoder.parameters()
    return any(type(x) is CodedWeight and x.form.filters for x in weights)


def roots(model: Any) -> dict[str, nn.Module]:
    """A pipeline's denoisers or an estimator's networks by name, or the model itself."""
    if isinstance(model, nn.Module):
        return {"": model}
    if type(model) is _Roots:
        return model.roots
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
    found = {name: part for name, part in modules.items() if is_a_denoiser(name)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no unet or transformer; "
            f"pass one of its models instead: {', '.join(modules)}"
        )
    return found | {
        name: x for name, x in modules.items() if is_an_autoencoder(name) and _is_reached(name, x)
    }
