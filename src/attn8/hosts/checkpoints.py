"""What the quantizers of transformers and diffusers have in common."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from attn8.hosts.convert import METHOD, code_weights, note_in_configs, weight_forms
from attn8.hosts.install import install_policy
from attn8.hosts.modules import named_modules
from attn8.hosts.policy import Policy, checked_globs
from attn8.spec.checks import check_method
from attn8.spec.method import Method
from attn8.stored.formats import VERSIONS
from attn8.weights.coded import CodedWeight
from attn8.weights.format import Form, looks_coded


class Settings:
    """As the `quantization_config` of `from_pretrained`, converts a model to 8 bits as it loads.

    Args:
        skip: Globs of module names. These modules, and those inside them, stay float and exact.
        precision: That of attention.
    """

    def __init__(self, skip: str | Iterable[str] = (), precision: str = "auto") -> None:
        check_method(precision, None)
        self.quant_method, self.version = METHOD, VERSIONS["checkpoint"]
        self.skip, self.precision = list(checked_globs(skip)), precision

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
        own = cls(stored.get("skip", ()), stored.get("precision", "auto"))
        return (own, rest) if return_unused_kwargs else own


class Loading:
    """One `from_pretrained`, from the empty model to the finished one."""

    def __init__(self, model: nn.Module, settings: Settings, is_stored: bool) -> None:
        self._is_stored = is_stored
        self._policy = Policy(Method(settings.precision), True, skip=tuple(settings.skip))
        modules = dict(named_modules(model))
        if is_stored:
            self._policy = self._policy.moved(modules, getattr(model, "base_model_prefix", ""))
        self._policy.fitted(modules, set())
        ties = getattr(model, "all_tied_weights_keys", None)
        self._forms = {} if is_stored else weight_forms(model, self._policy, ties)

    def codes(self, name: str) -> bool:
        return isinstance(self._forms.get(name), Form)

    def loaded(self, name: str, value: Tensor, empty: Tensor) -> Tensor:
        """What the model is to hold, given what the checkpoint does."""
        if self._is_stored and looks_coded(value) and empty.is_floating_point():
            return nn.Parameter(CodedWeight.stored(value, empty, name), requires_grad=False)
        if not self.codes(name):  # transformers 5.17 leaves a renamed weight in its stored type.
            return value.to(empty.dtype) if value.is_floating_point() else value
        if value.shape != empty.shape:
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, and the model needs {tuple(empty.shape)}"
            )
        coded = CodedWeight.of(value, self._forms[name])  # type: ignore[arg-type]
        return value if coded is None else nn.Parameter(coded, requires_grad=False)

    def finish(self, model: nn.Module) -> None:
        if not (self._is_stored or any(x.is_meta for x in model.parameters())):
            code_weights(model, self._policy)  # Those that the checkpoint lacked.
        install_policy(model, self._policy)
        note_in_configs(model, self._policy)
        # Other quantized models cannot change their float type, so the hosts would refuse that.
        for name in ("is_quantized", "quantization_method", "hf_quantizer"):
            vars(model).pop(name, None)
