"""Which of a model's modules are linear layers that 8 bits suit."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from attn8.linear.decide import is_wide_enough
from attn8.torch_private import run_while_tracing

# By the name of its forward: whether a layer's weights are [in, out].
_TRANSPOSED = {
    "torch.nn.modules.linear.Linear.forward": False,
    "transformers.pytorch_utils.Conv1D.forward": True,
}
# A choice among their outputs turns a small error into another answer.
_HEAD = re.compile(
    r"(^|\.)(\w+_head|head|classifier|score|logits|qa_outputs|embed_out|output_projection)(\.\w+)?$"
    r"|^(proj_out|final_layer\.\w+)$"
)
_ROUTER = re.compile(r"router|gating|moe_?gate|top_?k_?gate", re.IGNORECASE)
_GATES = ("gate", "wg")  # Routers if they narrow; an MLP's gate widens.


def is_transposed(module: nn.Module) -> bool | None:
    """None for a module that does not simply multiply by a weight of its own."""
    has_weight = "weight" in dict(module.named_parameters(recurse=False))
    return is_transposed_by(type(module).forward) if has_weight else None


@run_while_tracing
def is_transposed_by(forward: Any) -> bool | None:
    name = f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}"
    return None if hasattr(forward, "__wrapped__") else _TRANSPOSED.get(name)


def suited(modules: Mapping[str, nn.Module], prefix: str = "") -> set[str]:
    """The names of the layers that are neither heads, routers nor too narrow."""
    heads = {id(x.weight) for x in modules.values() if isinstance(x, nn.Embedding)}
    for module in modules.values():
        if hasattr(type(module), "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError):  # The model has none.
                heads.add(id(module.get_output_embeddings().weight))  # type: ignore[operator]

    def is_suited(name: str, module: nn.Module) -> bool:
        transposed, weight = is_transposed(module), getattr(module, "weight", None)
        if transposed is None or weight is None or nn.parameter.is_lazy(weight):
            return False
        around, _, own = name.rpartition(".")
        narrows = weight.shape[transposed] < weight.shape[not transposed]
        return not (
            id(weight) in heads
            or _HEAD.search(name.removeprefix(f"{prefix}."))
            or _ROUTER.search(f"{name} {type(modules.get(around)).__name__}")
            or (own in _GATES and narrows)
        ) and is_wide_enough(weight)

    return {name for name, module in modules.items() if is_suited(name, module)}
