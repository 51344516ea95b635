"""Converts a transformers model as it loads, and loads converted ones."""

import re
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from attn8.hosts.checkpoints import Loading, Settings, teach
from attn8.hosts.convert import METHOD


class Attn8Config(Settings, QuantizationConfigMixin):  # type: ignore[misc]
    __doc__ = Settings.__doc__


class _Load(ConversionOps):
    def __init__(self, quantizer: "_Quantizer") -> None:
        self._quantizer = quantizer

    def __deepcopy__(self, memo: Any) -> "_Load":
        return self

    def convert(self, tensors: Any, model: Any, full_layer_name: str, **_: Any) -> Any:  # type: ignore[override]
        quantizer, results = self._quantizer, {}
        for name, value in tensors.items():
            name = full_layer_name if quantizer.pre_quantized else name
            value = value[0] if isinstance(value, list) else value
            empty = model.get_parameter_or_buffer(name)
            for pattern, dtype in quantizer.dtypes.items():
                empty = empty.to(dtype) if re.search(pattern, name) else empty
            try:
                results[name] = quantizer.loading.loaded(name, value, empty)
            except ValueError as error:  # transformers would bury it in its report.
                quantizer.errors.append(error)
                results[name] = torch.zeros((), dtype=empty.dtype).expand(empty.shape)
        return results


class _Renaming(WeightRenaming):
    """A converted checkpoint has the model's own names, and some renamings would change those."""

    __slots__ = ("_names", "_renamings")

    def __init__(self, renamings: list[Any], model: Any) -> None:
        super().__init__("$^", "")
        prefix = f"{model.base_model_prefix}."
        names = {name.removeprefix(prefix) for name in model.state_dict()}
        self._renamings, self._names = renamings, names | {prefix + name for name in names}

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        for renaming in () if source_key in self._names else self._renamings:
            source_key = renaming.rename_source_key(source_key)[0]
        return source_key, None


class _Quantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, device_map: Any = None, **_: Any
    ) -> None:
        self.loading = Loading(model, self.quantization_config, self.pre_quantized)  # type: ignore[arg-type]
        self.loading.refuse_disk(device_map)
        self._model = model
        self.dtypes = model._get_dtype_plan(model.config.dtype)
        self.errors: list[ValueError] = []

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if hasattr(self, "loading"):  # By then "auto" has been worked out.
            self.loading.refuse_disk(device_map)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        form = self.loading.forms.get(param_name)
        return param.element_size() if form is None else form.nbytes / param.numel()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self.loading.codes(param_name)

    def get_quantize_ops(self) -> _Load:
        return _Load(self)

    def update_weight_conversions(self, conversions: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        """A converted checkpoint has the model's own layout, so nothing is split or stacked."""
        if not self.pre_quantized:
            return conversions
        renamings = [x for x in conversions if not isinstance(x, WeightConverter)]
        keys = {name.rpartition(".")[2] for name, _ in self._model.named_parameters()}
        loads = [WeightConverter(f"{key}$", key, [_Load(self)]) for key in keys]
        return [_Renaming(renamings, self._model), *loads]

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        if self.errors:
            raise self.errors[0]
        self.loading.finish(model)
        return model


def set_config(module: Any, settings: dict[str, Any] | None) -> None:
    if not isinstance(module, PreTrainedModel):
        return
    if settings is not None:
        module.config.quantization_config = settings
        vars(module)["_weight_conversions"] = []  # Saving would undo them, which codes cannot take.
    elif isinstance(own := getattr(module.config, "quantization_config", None), dict):  # noqa: SIM102
        if own.get("quant_method") == METHOD:
            del module.config.quantization_config
    if settings is None and vars(module).get("_weight_conversions") == []:
        del module._weight_conversions


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Attn8Config
auto.AUTO_QUANTIZER_MAPPING[METHOD] = _Quantizer
teach(PreTrainedModel, set_config)
