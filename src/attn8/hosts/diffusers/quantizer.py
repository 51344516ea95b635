"""Converts a diffusers model as it loads, and loads converted ones."""

import functools
import math
from operator import attrgetter
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.hooks.group_offloading import ModuleGroup
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from attn8.hosts.checkpoints import Loading, Settings, teach
from attn8.hosts.convert import METHOD
from attn8.spec.weight_format import Form, looks_coded
from attn8.weights import state
from attn8.weights.coded import CodedWeight

# By the name of each layer that joins several: one of those.
_JOINED = {
    "to_qkv": "to_k",
    "to_kv": "to_k",
    "to_added_qkv": "add_k_proj",
    "to_added_kv": "add_k_proj",
}


class _Name(str):
    """diffusers takes a method's name for a member of its enum."""

    @property
    def value(self) -> str:
        return str(self)


class Attn8Config(Settings, QuantizationConfigMixin):  # type: ignore[misc]
    __doc__ = Settings.__doc__

    def __init__(
        self, skip: Any = (), precision: str = "auto", bits: int = 8, convolutions: bool = False
    ) -> None:
        super().__init__(skip, precision, bits, convolutions)
        self.quant_method = _Name(METHOD)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class _Quantizer(DiffusersQuantizer):
    is_serializable = is_trainable = is_compileable = True
    use_keep_in_fp32_modules = True

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        return torch_dtype or torch.get_default_dtype()  # Otherwise it would cast the codes.

    def _process_model_before_weight_loading(
        self, model: Any, state_dict: Any = None, **_: Any
    ) -> None:
        if state_dict is not None:  # `from_single_file` takes any file for a converted one.
            self.pre_quantized = any(map(looks_coded, state_dict.values()))
        self._loading = Loading(model, self.quantization_config, self.pre_quantized)  # type: ignore[arg-type]

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if hasattr(self, "_loading"):  # By then "auto" has been worked out.
            self._loading.refuse_disk(device_map)

    def get_special_dtypes_update(self, model: Any, torch_dtype: Any) -> dict[str, torch.dtype]:
        """`device_map` counts a weight by its type."""
        forms = Loading(model, self.quantization_config, self.pre_quantized).forms  # type: ignore[arg-type]
        codes = sum(math.prod(form.shape) for form in forms.values())
        self._share_of_codes = codes / sum(form.nbytes for form in forms.values()) if codes else 1
        return dict.fromkeys(forms, torch.uint8)

    def adjust_max_memory(self, max_memory: Any) -> Any:
        """What the steps take comes on top of a byte for each weight."""
        return {device: int(size * self._share_of_codes) for device, size in max_memory.items()}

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


def _code_joined_projections(parent: Any, name: str, layer: Any) -> None:
    """`fuse_qkv_projections` adds such a layer, and then copies the weights into it."""
    source = getattr(parent, _JOINED[name], None) if name in _JOINED else None
    if type(layer) is torch.nn.Linear and type(getattr(source, "weight", None)) is CodedWeight:
        zeros = torch.zeros_like(layer.weight)
        coded = CodedWeight.of(zeros, Form.of(zeros, False, False))
        layer.weight = torch.nn.Parameter(coded, layer.weight.requires_grad)  # type: ignore[arg-type]
        state.add_hooks(layer)


torch.nn.modules.module.register_module_module_registration_hook(_code_joined_projections)
teach(ModelMixin, set_config)
ModuleGroup.__init__ = _make_group_of_bytes  # type: ignore[method-assign]
auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Attn8Config
auto.AUTO_QUANTIZER_MAPPING[METHOD] = _Quantizer
