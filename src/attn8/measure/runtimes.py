"""Attention and models in other runtimes, each given its inputs in the layout that it prefers."""

import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from attn8.measure.peers import Inputs, UnavailableError, find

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


def in_onnxruntime_int8(model: Any, inputs: dict[str, Any]) -> Callable[..., list[torch.Tensor]]:
    """Exports a transformers model for inputs of these shapes, and quantizes it dynamically."""
    if model.device.type != "cpu" or model.dtype != torch.float32:
        raise UnavailableError("it is measured on the CPU, from float32, only")
    quantize = _from_onnxruntime("quantize_dynamic", "onnxruntime.quantization")
    find("onnxscript", "__name__")
    tensors = {name: x for name, x in inputs.items() if isinstance(x, torch.Tensor)}
    settings = {name: x for name, x in inputs.items() if name not in tensors}
    with tempfile.TemporaryDirectory() as folder:
        floats, codes = Path(folder, "floats.onnx"), Path(folder, "codes.onnx")
        torch.onnx.export(
            _FirstOutput(model, list(tensors), settings).eval(), tuple(tensors.values()), floats,
            input_names=list(tensors), dynamo=True, verbose=False,
        )  # fmt: skip
        graph = find("onnx", "load")(floats)
        del graph.graph.value_info[:]  # The quantizer transposes weights, and trips over these.
        quantize(graph, codes, op_types_to_quantize=["MatMul"], per_channel=True)
        session = _session(codes)
    names = [each.name for each in session.get_inputs()]

    def run(**given: Any) -> list[torch.Tensor]:
        return [torch.from_numpy(session.run(None, {x: given[x].numpy() for x in names})[0])]

    return run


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
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then uses its stub.
    feeds = _feeds(x)
    for name in "kv":
        feeds[name] = feeds[name].repeat_interleave(x.query.shape[1] // x.key.shape[1], 1)
    arrays = [tensor.contiguous().numpy() for tensor in feeds.values()]
    parameters = [
        find("openvino.opset13", "parameter")(array.shape, array.dtype) for array in arrays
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
