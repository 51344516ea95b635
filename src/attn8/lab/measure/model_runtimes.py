"""The other runtimes that run a whole model. Each is called as the transformers model would be."""

from importlib.util import find_spec
from typing import Any

import transformers

from attn8.lab.measure import arms
from attn8.lab.measure.ctranslate2 import CTranslate2Int8
from attn8.lab.measure.llama_cpp import LlamaCpp
from attn8.lab.measure.models import load_model
from attn8.lab.measure.reference import Reference
from attn8.lab.measure.runtimes import OnnxRuntimeInt8, OpenVinoInt8

_PACKAGES = {
    arms.ONNX_INT8: ("onnxruntime", "onnx"),
    arms.OPENVINO_INT8: ("openvino", "nncf"),
    arms.LLAMA_CPP: ("llama_cpp", "gguf"),
    arms.CTRANSLATE2: ("ctranslate2",),
}


def is_installed(arm: str) -> bool:
    return all(map(find_spec, _PACKAGES[arm]))


def in_runtime(
    arm: str, name: str, model: Any, inputs: dict[str, Any], reference: Reference
) -> Any:
    """`name` is the model's checkpoint."""
    if arm == arms.CTRANSLATE2:
        return CTranslate2Int8(model.config, name, reference.follower.prompt)
    if arm == arms.LLAMA_CPP:
        whole = (
            model if model.can_generate() else load_model(transformers.AutoModelForCausalLM, name)
        )
        return LlamaCpp(whole, inputs, reference.count)
    return (OnnxRuntimeInt8 if arm == arms.ONNX_INT8 else OpenVinoInt8)(model, inputs)
