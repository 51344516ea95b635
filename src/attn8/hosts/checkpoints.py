"""What the quantizers of transformers and diffusers have in common."""

import functools
import glob
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from attn8.hosts.convert import (
    METHOD,
    code_weights,
    has_coded_weights,
    note_in_configs,
    stored_settings,
    weight_forms,
)
from attn8.hosts.four_bits import to_four_bits
from attn8.hosts.install import install_policy
from attn8.hosts.modules import named_modules
from attn8.hosts.patch import handler_of, patch_of
from attn8.hosts.policy import Policy, checked_globs
from attn8.spec.checks import check_bits, check_flag, check_method
from attn8.spec.method import Method
from attn8.spec.weight_format import Form, looks_coded
from attn8.stored.formats import VERSIONS
from attn8.weights.coded import CodedWeight


class Settings:
    """As the `quantization_config` of `from_pretrained`, converts a model as it loads.

    Args:
        skip: Globs of module names. These modules, and those inside them, stay float and exact.
        precision: That of attention.
        bits: With 4, it then calibrates as `attn8.convert` does without an example.
        convolutions: Also convert the convolutions.
    """

    def __init__(
        self,
        skip: str | Iterable[str] = (),
        precision: str = "auto",
        bits: int = 8,
        convolutions: bool = False,
    ) -> None:
        check_method(precision, None)
        check_bits(bits)
        check_flag("convolutions", convolutions)
        self.convolutions = convolutions
        self.quant_method, self.version = METHOD, VERSIONS["checkpoint"]
        self.skip, self.precision, self.bits = list(checked_globs(skip)), precision, bits

    @classmethod
    def from_dict(
        cls, stored: dict[str, Any], return_unused_kwargs: bool = False, **rest: Any
    ) -> Any:
        version = stored.get("version")
        if type(version) is not int or version > VERSIONS["checkpoint"]:
            raise ValueError(
                f"this checkpoint has format version {version!r}, and this attn8 reads up to "
                f"version {VERSIONS['checkpoint']}; upgrade attn8"
            )
        own = cls(
            **{x: stored[x] for x in ("skip", "precision", "bits", "convolutions") if x in stored}
        )
        return (own, rest) if return_unused_kwargs else own


class Loading:
    """One `from_pretrained`, from the empty model to the finished one."""

    def __init__(self, model: nn.Module, settings: Settings, is_stored: bool) -> None:
        self._is_stored, self._bits = is_stored, settings.bits
        self._policy = Policy(
            Method(settings.precision),
            True,
            skip=tuple(settings.skip),
            convolutions=settings.convolutions,
        )
        modules = dict(named_modules(model))
        if is_stored:
            self._policy = self._policy.moved(modules, getattr(model, "base_model_prefix", ""))
        self._policy.fitted(modules, set())
        ties = getattr(model, "all_tied_weights_keys", None)
        forms = weight_forms(model, self._policy, ties).items()
        self.forms = {name: form for name, form in forms if isinstance(form, Form)}

    def codes(self, name: str) -> bool:
        """Whether it converts this weight while loading."""
        return not self._is_stored and name in self.forms

    def refuse_disk(self, device_map: Any) -> None:
        """The hosts would write a weight there in a form that they cannot read back."""
        places = device_map if isinstance(device_map, dict) else {}
        for name in self.forms:
            around = [x for x in places if not x or f"{name}.".startswith(f"{x}.")]
            if around and places[max(around, key=len)] == "disk":
                raise ValueError(
                    f"attn8 cannot offload {name} to disk while loading. Leave out device_map or "
                    "raise max_memory: a converted checkpoint stays on disk, and is read as needed"
                )

    def loaded(self, name: str, value: Tensor, empty: Tensor) -> Tensor:
        """What the model is to hold, given what the checkpoint does."""
        if self._is_stored and looks_coded(value) and empty.is_floating_point():
            return nn.Parameter(CodedWeight.stored(value, empty, name))
        if not self.codes(name):  # transformers 5.17 leaves a renamed weight in its stored type.
            return value.to(empty.dtype) if value.is_floating_point() else value
        if value.shape != empty.shape:
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, and the model needs {tuple(empty.shape)}"
            )
        coded = CodedWeight.of(value, self.forms[name])
        return value if coded is None else nn.Parameter(coded)

    def finish(self, model: nn.Module) -> None:
        if not (self._is_stored or any(x.is_meta for x in model.parameters())):
            code_weights(model, self._policy)  # Those that the checkpoint lacked.
        if self._bits == 4 and not self._is_stored:
            to_four_bits(model, self._policy, None)
        install_policy(model, self._policy)
        note_in_configs(model, self._policy)
        # Other quantized models cannot change their float type, so the hosts would refuse that.
        for name in ("is_quantized", "quantization_method", "hf_quantizer"):
            vars(model).pop(name, None)


def teach(base: Any, set_config: Callable[[Any, dict[str, Any] | None], None]) -> None:
    """Has a host's models count their codes' bytes, and name attn8 in any checkpoint of them."""
    save, footprint = base.save_pretrained, base.get_memory_footprint

    @functools.wraps(save)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patch = patch_of(self)
        is_whole = patch is not None and patch.is_root and not patch.installation.policy.reaches
        if not is_whole and any(map(has_coded_weights, self.modules())):
            set_config(self, stored_settings(self, _policy_of_parts(self)))
        return save(self, *args, **kwargs)

    @functools.wraps(footprint)
    def get_memory_footprint(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        coded: Iterable[Any] = (x for x in self.parameters() if type(x) is CodedWeight)
        saved = sum(x.numel() * x.element_size() - x.held_bytes for x in coded)
        return footprint(self, *args, **kwargs) - saved

    base.save_pretrained, base.get_memory_footprint = save_pretrained, get_memory_footprint


def _policy_of_parts(model: nn.Module) -> Policy:
    """For a model of which parts were converted: one that skips all the others."""
    modules = dict(named_modules(model))
    handlers = {name: own for name, x in modules.items() if (own := handler_of(x))}
    active = [name for name, x in handlers.items() if x.method.precision != "exact"]
    active += [name for name, x in modules.items() if has_coded_weights(x)]
    weights: Iterable[Any] = model.parameters()
    every = Policy(convolutions=any(type(x) is CodedWeight and x.form.filters for x in weights))
    suited = [name for name, x in weight_forms(model, every).items() if isinstance(x, Form)]
    kept, reached = _with_all_around(active), _with_all_around([*suited, *handlers])
    skip = [
        glob.escape(name)
        for name in modules
        if name in reached and name not in kept and name.rpartition(".")[0] in kept
    ]
    patches = (patch_of(modules[name]) for name in active)
    methods = (patch.installation.policy.method for patch in patches if patch)
    return Policy(next(methods, Method()), True, skip=tuple(skip))


def _with_all_around(names: list[str]) -> set[str]:
    return {".".join(x.split(".")[:depth]) for x in names for depth in range(x.count(".") + 2)}
