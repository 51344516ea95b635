"""attn8.apply and attn8.remove."""

import os
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from attn8.dispatch.record import ModuleName
from attn8.integrations.intercept import Site
from attn8.integrations.plan import Plan
from attn8.integrations.wrap import unwrap, wrap
from attn8.spec.options import check_method

Model = TypeVar("Model")

_DENOISERS = ("unet", "transformer", "controlnet", "denoiser")
# Each wrapper costs a little on every call. A parent's would catch any attention in these.
_SIMPLE_LAYERS = ("Norm", "Activation", "Conv1D", "LayerScale")
_TORCH_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def apply(
    model: Model,
    *,
    precision: str = "auto",
    backend: str | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    skip: str | Iterable[str] = (),
) -> Model:
    """Runs the attention of a model, or of a diffusers pipeline's denoisers, through attn8.

    Works in place, replaces any earlier ``apply``, and returns the model.

    Args:
        plan: A precision for each layer, from ``calibrate``, or the path of a saved one.
        skip: Globs of module names. These modules, and those inside them, stay exact.
    """
    check_method(precision, backend)
    modules = dict(named_modules(model))
    precisions = {}
    if plan is not None:
        if precision != "auto":
            raise ValueError(
                f"a plan sets each layer's precision; leave out precision={precision!r}"
            )
        plan = plan if isinstance(plan, Plan) else Plan.load(plan)
        plan.check_fit(modules)
        precisions = plan.precisions
    skipped = _skipped(modules, [skip] if isinstance(skip, str) else list(skip))

    remove(model)
    roots = denoisers(model)
    for name, module in modules.items():
        if name in roots or name in precisions or _may_call_attention(module):
            own = "exact" if name in skipped else precisions.get(name, precision)
            wrap(module, Site(own, backend, ModuleName(name)), name in roots)
    if "transformers" in sys.modules:
        from attn8.integrations import transformers

        transformers.switch_eager_models(modules.values())
    return model


def remove(model: Model) -> Model:
    """Undoes ``apply``, and returns the model."""
    for _, module in named_modules(model):
        unwrap(module)
        if "_attn8_config" in vars(module):
            from attn8.integrations import transformers

            transformers.restore_config(module)
    return model


def named_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that `apply` reaches, named as they are without torch.compile."""
    for prefix, root in denoisers(model).items():
        for name, module in root.named_modules(prefix=prefix):
            if "_orig_mod" not in module._modules:
                yield ".".join(part for part in name.split(".") if part != "_orig_mod"), module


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


def _may_call_attention(module: nn.Module) -> bool:
    if isinstance(module, _TORCH_ATTENTION) or "forward" in vars(module):
        return True
    if not module._modules and type(module).__name__.endswith(_SIMPLE_LAYERS):
        return False
    return not getattr(type(module).forward, "__module__", "").startswith("torch.nn.")


def _skipped(modules: dict[str, nn.Module], patterns: list[str]) -> set[str]:
    skipped = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes globs of module names, not {pattern!r}")
        matches = {
            name
            for name in modules
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        }
        if not matches:
            examples = ", ".join(
                [name for name in modules if "att" in name.lower()][:3] or list(modules)[:4]
            )
            raise ValueError(
                f"skip pattern {pattern!r} matches no module; names look like {examples}"
            )
        skipped |= matches
    return skipped
