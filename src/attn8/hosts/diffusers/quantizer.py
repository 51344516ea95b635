"""Converts a diffusers model as it loads, and loads converted ones."""

import functools
from operator import attrgetter
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.hooks.group_offloading import ModuleGroup
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from attn8.hosts.checkpoints import Loading, Settings
from attn8.hosts.convert import METHOD
from attn8.weights.coded import CodedWeight
from attn8.weights.format import looks_coded


class _Name(str):
    """diffusers takes a method's name for a member of its enum."""

    @property
    def value(self) -> str:
        return str(self)


class Attn8Config(Settings, QuantizationConfigMixin):  # type: ignore[misc]
    __doc__ = Settings.__doc__

    def __init__(self, skip: Any = (), precision: str = "auto") -> None:
        super().__init__(skip, precision)
        self.quant_method = _Name(METHOD)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class _Quantizer(DiffusersQuantizer):
    is_serializable = is_trainable = is_compileable = True
    use_keep_in_fp32_modules = True

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        return torch_dtype or torch.get_default_dtype()  # Otherwise it would cast the codes.

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self._loading = Loading(model, self.quantization_config, self.pre_quantized)  # type: ignore[arg-type]

    def check_if_quantized_param(  # type: ignore[override]
        self, model: Any, value: Any, name: str, *_: Any, **__: Any
    ) -> bool:
        return self._loading.codes(name) or (
            looks_coded(value) and attrgetter(name)(model).ndim > 1
        )

    def create_quantized_param(
        self, model: Any, value: Any, name: str, device: Any, *_: Any, **__: Any
    ) -> Any:
        path, _dot, key = name.rpartition(".")
        module = model.get_submodule(path)
        empty = getattr(module, key)
        if set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
            empty = empty.float()
        own = self._loading.loaded(name, value.to(device), empty)
        setattr(module, key, own if type(own) is CodedWeight else torch.nn.Parameter(own))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        vars(self).pop("_loading").finish(model)  # The model keeps this object.
        return model


def set_config(module: Any, settings: dict[str, Any] | None) -> None:
    if not isinstance(module, ModelMixin) or not hasattr(module, "_internal_dict"):
        return
    config = dict(module.config)
    own = config.get("quantization_config")
    if settings is not None:
        config["quantization_config"] = settings
    elif isinstance(own, dict) and own.get("quant_method") == METHOD:
        del config["quantization_config"]
        vars(module).pop("hf_quantizer", None)
    else:
        return
    vars(module)["_internal_dict"] = FrozenDict(config)


class _BytesOf:
    """Group offloading to disk saves a tensor's `data`, and assigns what it loads."""

    def __init__(self, weight: CodedWeight) -> None:
        self._weight = weight

    @property
    def data(self) -> torch.Tensor:
        return self._weight.codes

    @data.setter
    def data(self, codes: torch.Tensor) -> None:
        self._weight.data = CodedWeight.around(codes, self._weight.form, self._weight.dtype)


_make_group = ModuleGroup.__init__


@functools.wraps(_make_group)
def _make_group_of_bytes(self: Any, *args: Any, **kwargs: Any) -> None:
    _make_group(self, *args, **kwargs)
    if self.offload_to_disk_path is not None:
        own = self.key_to_tensor.items()
        self.key_to_tensor = {key: _BytesOf(x) if type(x) is CodedWeight else x for key, x in own}
        self.tensor_to_key = {x: key for key, x in self.key_to_tensor.items()}


ModuleGroup.__init__ = _make_group_of_bytes  # type: ignore[method-assign]
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Attn8Config
auto.AUTO_QUANTIZER_MAPPING[METHOD] = _Quantizer
