"""Attention in ONNX Runtime and OpenVINO, each given its inputs in the layout that it prefers."""

import os
import sys
from collections.abc import Callable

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


def _onnxruntime(x: Inputs) -> Bound:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    feeds, helper = _feeds(x), find("onnx", "helper")
    find("onnxruntime", "disable_telemetry_events")()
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
    options = find("onnxruntime", "SessionOptions")()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin between calls would take cores from the other arms.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()
    session = find("onnxruntime", "InferenceSession")(model, options, ["CPUExecutionProvider"])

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
