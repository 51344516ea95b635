"""Attention and models in other runtimes, each given its inputs in the layout that it prefers."""

import contextlib
import io
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from attn8.backends.cpu import NO_KERNELS, machine
from attn8.lab.measure.peers import Inputs, UnavailableError, find

Bound = Callable[[], torch.Tensor]


def _feeds(x: Inputs) -> dict[str, torch.Tensor]:
    if not x.query.is_cpu or x.query.dtype != torch.float32:
        raise UnavailableError("it is measured on the CPU in float32 only")
    feeds = dict(zip("qkv", x.tensors, strict=True))
    if x.mask is not None:
        feeds["mask"] = x.mask.expand(*x.mask.shape[:2], x.query.shape[2], x.key.shape[2])
    return feeds


def _from_onnxruntime(name: str, module: str = "onnxruntime") -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    find("onnxruntime", "disable_telemetry_events")()
    return find(module, name)


def _session(model: bytes | Path) -> Any:
    options = _from_onnxruntime("SessionOptions")()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin between calls would take cores from the other arms.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return _from_onnxruntime("InferenceSession")(model, options, ["CPUExecutionProvider"])


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str], settings: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.settings)[0]


def _split(model: Any, inputs: dict[str, Any]) -> tuple[_FirstOutput, dict[str, torch.Tensor]]:
    """The model as a function of its tensors alone, and those."""
    if model.device.type != "cpu" or model.dtype != torch.float32:
        raise UnavailableError("it is measured on the CPU, from float32, only")
    tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    settings = {name: x for name, x in inputs.items() if name not in tensors}
    return _FirstOutput(model, list(tensors), settings).eval(), tensors


def _from_openvino(name: str, module: str = "openvino") -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then uses its stub.
    return find(module, name)


class OpenVinoInt8:
    """Compiled for these shapes, and calibrated by NNCF on these very inputs, which favours it."""

    def __init__(self, model: Any, inputs: dict[str, Any], is_a_transformer: bool = True) -> None:
        plain, tensors = _split(model, inputs)
        self._names, shapes = list(tensors), [list(x.shape) for x in tensors.values()]
        quantize, samples = _from_openvino("quantize", "nncf"), [self._arrays(inputs)]
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            convert = _from_openvino("convert_model")
            floats = convert(plain, example_input=tuple(tensors.values()), input=shapes)
            kind = find("nncf", "ModelType").TRANSFORMER if is_a_transformer else None
            fix = find("nncf", "OverflowFix").ENABLE if _saturates() else None
            codes = quantize(
                floats, find("nncf", "Dataset")(samples), model_type=kind, subset_size=1,
                advanced_parameters=find("nncf", "AdvancedQuantizationParameters")(fix),
            )  # fmt: skip
        constants = (x for x in codes.get_ops() if x.get_type_name() == "Constant")
        self.weight_bytes = sum(x.get_byte_size() for x in constants)
        # Pinning its threads would leave the caller's pinned for the other arms.
        settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_CPU_PINNING": False}
        compiled = _from_openvino("Core")().compile_model(codes, "CPU", settings)
        self._request = compiled.create_infer_request()

    def _arrays(self, inputs: dict[str, Any]) -> list[Any]:
        return [inputs[name].numpy() for name in self._names]

    def __call__(self, **given: Any) -> list[torch.Tensor]:
        outputs = self._request.infer(self._arrays(given), share_inputs=True, share_outputs=True)
        return [torch.from_numpy(outputs[0])]


class OnnxRuntimeInt8:
    """A transformers model for inputs of these shapes: optimized, then quantized dynamically."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        plain, tensors = _split(model, inputs)
        quantize = _from_onnxruntime("quantize_dynamic", "onnxruntime.quantization")
        with tempfile.TemporaryDirectory() as folder:
            floats, codes = Path(folder, "floats.onnx"), Path(folder, "codes.onnx")
            _export(plain, tensors, floats)
            _optimized(floats, model).save_model_to_file(str(fused := Path(folder, "fused.onnx")))
            quantize(
                fused, codes, op_types_to_quantize=["MatMul", "Attention"],
                per_channel=True, reduce_range=_saturates(),
                extra_options={"DefaultTensorType": find("onnx", "TensorProto").FLOAT},
            )  # fmt: skip
            self._session, self.weight_bytes = _session(codes), codes.stat().st_size
        self._names = [each.name for each in self._session.get_inputs()]

    def __call__(self, **given: Any) -> list[torch.Tensor]:
        feeds = {name: given[name].numpy() for name in self._names}
        return [torch.from_numpy(self._session.run(None, feeds)[0])]


def _export(plain: _FirstOutput, tensors: dict[str, torch.Tensor], path: Path) -> None:
    """The transformer optimizer knows the graphs that the tracing exporter makes of eager code."""
    model: Any = plain.model
    find("onnx", "load")
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                plain, tuple(tensors.values()), str(path), input_names=list(tensors), dynamo=False,
                opset_version=17,
            )  # fmt: skip
    finally:
        model.set_attn_implementation(before)


def _optimized(path: Path, model: Any) -> Any:
    optimize = _from_onnxruntime("optimize_model", "onnxruntime.transformers.optimizer")
    kind = {"pixel_values": "vit", "input_features": "bart"}.get(model.main_input_name, "bert")
    kind = "gpt2" if model.config.model_type == "gpt2" else kind
    sizes = (getattr(model.config, name, 0) for name in ("num_attention_heads", "hidden_size"))
    return optimize(str(path), kind, *sizes, opt_level=0)


def _saturates() -> bool:
    """On x86 without VNNI the runtimes' products can, and their docs advise 7-bit weights."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and (bool(NO_KERNELS) or not any("vnni" in name for name in machine.runnable()))


def _onnxruntime(x: Inputs) -> Bound:
    feeds, helper = _feeds(x), find("onnx", "helper")
    heads = x.query.shape[1]
    plain = x.mask is None and not x.causal and not x.grouped
    if plain:  # This operator has the runtime's flash kernel.
        feeds = {name: tensor.transpose(1, 2).flatten(2) for name, tensor in feeds.items()}
        node = helper.make_node(
            "MultiHeadAttention", list(feeds), ["out"], domain="com.microsoft", num_heads=heads
        )
    else:
        node = helper.make_node("Attention", list(feeds), ["out"], is_causal=int(x.causal))
    arrays = {name: tensor.contiguous().numpy() for name, tensor in feeds.items()}
    kinds = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in arrays.items()}
    graph = helper.make_graph(
        [node],
        "attention",
        [helper.make_tensor_value_info(name, kinds[name], arrays[name].shape) for name in arrays],
        [helper.make_tensor_value_info("out", kinds["q"], None)],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    session = _session(
        helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()
    )

    def run() -> torch.Tensor:
        out = torch.from_numpy(session.run(None, arrays)[0])
        return torch.unflatten(out, 2, (heads, -1)).transpose(1, 2) if plain else out

    return run


def _openvino(x: Inputs) -> Bound:
    feeds = _feeds(x)
    for name in "kv":
        feeds[name] = feeds[name].repeat_interleave(x.query.shape[1] // x.key.shape[1], 1)
    arrays = [tensor.contiguous().numpy() for tensor in feeds.values()]
    parameters = [
        _from_openvino("parameter", "openvino.opset13")(array.shape, array.dtype)
        for array in arrays
    ]
    node = find("openvino.opset13", "scaled_dot_product_attention")(*parameters, causal=x.causal)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = find("openvino", "Model")([node], parameters)
    request = (
        find("openvino", "Core")().compile_model(model, "CPU", settings).create_infer_request()
    )
    return lambda: torch.from_numpy(request.infer(arrays, share_inputs=True, share_outputs=True)[0])


RUNTIMES: dict[str, Callable[[Inputs], Bound]] = {
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}
