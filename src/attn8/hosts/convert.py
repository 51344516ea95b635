"""Swaps a model's float weights for coded ones, and back."""

import importlib
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from attn8.hosts.classify import LINEAR, OF_WEIGHTS, PRODUCTS
from attn8.hosts.modules import named_modules, roots, tree
from attn8.hosts.patch import patch_of
from attn8.hosts.policy import Policy
from attn8.spec.weight_format import DTYPES, Form
from attn8.stored.formats import VERSIONS
from attn8.weights import layers, state
from attn8.weights.coded import CodedWeight
from attn8.weights.layers import Use
from attn8.weights.mirror import Mirror

METHOD = "attn8"


def weight_forms(
    model: Any, policy: Policy, ties: Mapping[str, str] | None = None
) -> dict[str, Form | str]:
    """For each matrix by name: its form in 8 bits, or why it stays float.

    `ties` names the source of each weight that a loader is yet to tie.
    """
    found: dict[str, Form | str] = {}
    groups: dict[int, list[str]] = {}
    for prefix, root in roots(model).items():
        modules = dict(tree(root, prefix))
        own = {
            f"{name}.{key}".lstrip("."): (name, key, weight, use)
            for name, use in layers.uses(modules, prefix).items()
            for key, weight in modules[name].named_parameters(recurse=False)
            if not nn.parameter.is_lazy(weight) and weight.ndim > 1
        }
        for path, (name, key, weight, use) in own.items():
            found[path] = _form_of(weight, key, use, name, policy)
            source = own.get((ties or {}).get(path, path), own[path])[2]
            groups.setdefault(id(source), []).append(path)
    for paths in groups.values():  # Tied weights stay one copy, which must suit all their uses.
        forms = [found[path] for path in paths]
        reasons = [x for x in forms if isinstance(x, str)]
        shared = reasons[0] if reasons else max(forms, key=lambda x: x.centred)  # type: ignore[union-attr]
        found |= dict.fromkeys(paths, shared)
    return found


def _form_of(
    weight: nn.Parameter, key: str, use: Use | str, name: str, policy: Policy
) -> Form | str:
    if isinstance(use, str) or key not in use.weights:
        return use if isinstance(use, str) else "not a linear layer"
    is_convolution = use.kind == layers.CONVOLUTION
    if is_convolution and not (policy.convolutions or type(weight) is CodedWeight):
        return "a convolution, which needs convolutions=True"
    method = policy.for_weights(name, True, is_convolution)
    if method is None or method.precision == "exact":
        return "skipped"
    if type(weight) not in (nn.Parameter, CodedWeight) or weight.dtype not in DTYPES:
        return "not of float32, bfloat16 or float16"
    if is_convolution:
        return Form.of_convolution(weight.shape)
    return Form.of(weight, use.transposed, use.kind == layers.HEAD)


def code_weights(model: Any, policy: Policy) -> None:
    """One at a time, so that each float weight is freed before the next is coded."""
    modules, forms = dict(named_modules(model)), weight_forms(model, policy)
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    chosen: dict[int, Form] = {}
    for path, form in forms.items():
        name, _, key = path.rpartition(".")
        if isinstance(form, Form) and type(weight := getattr(modules[name], key)) is nn.Parameter:
            if weight.is_meta:
                raise ValueError(
                    f"{path} is on the meta device; convert the model before offloading it, or "
                    "load it with quantization_config=Attn8Config()"
                )
            places.setdefault(id(weight), []).append((modules[name], key))
            chosen[id(weight)] = form
    for identity, own in places.items():
        weight = getattr(*own[0])
        if (coded := CodedWeight.of(weight, chosen[identity])) is not None:
            parameter = nn.Parameter(coded, weight.requires_grad)
            for module, key in own:
                setattr(module, key, parameter)
                state.add_hooks(module)
            Mirror.forget(weight)


def decode_weights(model: Any) -> None:
    plain: dict[int, tuple[CodedWeight, nn.Parameter]] = {}
    for _, module in named_modules(model):
        for key, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if type(weight) is CodedWeight:
                if id(weight) not in plain:
                    plain[id(weight)] = weight, nn.Parameter(weight.decoded(), weight.requires_grad)
                setattr(module, key, plain[id(weight)][1])
        state.remove_hooks(module)
    _set_configs(model, None)


def has_coded_weights(module: nn.Module) -> bool:
    return any(type(x) is CodedWeight for x in module.parameters(recurse=False))


def stored_settings(model: Any, policy: Policy) -> dict[str, Any]:
    settings = {"quant_method": METHOD, "version": VERSIONS["checkpoint"]}
    weights: Iterable[Any] = (
        x for _, module in named_modules(model) for x in module.parameters(recurse=False)
    )
    coded = [x for x in weights if type(x) is CodedWeight]
    if policy.convolutions or any(x.form.filters for x in coded):
        settings["convolutions"] = True
    settings["bits"] = min((x.bits for x in coded), default=8)
    return settings | {"skip": list(policy.skip), "precision": policy.method.precision}


def note_in_configs(model: Any, policy: Policy) -> None:
    """So that `save_pretrained` writes a checkpoint which `from_pretrained` knows."""
    _set_configs(model, stored_settings(model, policy))


def _set_configs(model: Any, settings: dict[str, Any] | None) -> None:
    for library in ("transformers", "diffusers"):
        base = "modeling_utils" if library == "transformers" else "models.modeling_utils"
        if f"{library}.{base}" in sys.modules:
            host = importlib.import_module(f"attn8.hosts.{library}.quantizer")
            for _, module in named_modules(model):
                host.set_config(module, settings)


def weight_bytes(model: Any) -> int:
    """Of its parameters, and of the codes that `linear=True` keeps beside them."""
    held: dict[int, Tensor] = {}
    for _, module in named_modules(model):
        is_mirrored = (patch := patch_of(module)) is not None and patch.role.kind in OF_WEIGHTS
        for x in module.parameters(recurse=False):
            own: list[Tensor] = [x]
            own += Mirror.codes_of(x) if is_mirrored and type(x) is nn.Parameter else []
            held |= {id(y): y for y in own}
    return sum(
        x.held_bytes if type(x) is CodedWeight else x.numel() * x.element_size()
        for x in held.values()
        if not nn.parameter.is_lazy(x)
    )


def float_shares(model: Any, policy: Policy) -> dict[str, float]:
    """Of the numbers in a model's matrices, those that are not in 8 bits, by the reason."""
    modules, counts, seen = dict(named_modules(model)), Counter[str](), set()
    for path, form in weight_forms(model, policy).items():
        name, _, key = path.rpartition(".")
        weight, patch = getattr(modules[name], key), patch_of(modules[name])
        if id(weight) in seen:
            continue
        seen.add(id(weight))
        if type(weight) is CodedWeight:
            reason = ""
        elif isinstance(form, str):
            reason = form
        elif patch and patch.role.kind in (LINEAR, PRODUCTS):
            reason = ""
        elif not policy.linear and not policy.linear_layers:
            reason = "a linear layer, which needs linear=True"
        elif form.centred or isinstance(modules[name], nn.Embedding):
            reason = "embeddings and the vocabulary head, which only convert codes"
        else:
            reason = "skipped, or replaced by another library"
        counts[reason] += weight.numel()
    return {reason: n / counts.total() for reason, n in counts.most_common() if reason}
