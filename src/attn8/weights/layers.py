"""Which of a model's weights 8 bits suit, and why the others stay float."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from attn8.torch_private import run_while_tracing

LINEAR = "linear"
HEAD = "vocabulary head"
TABLE = "token embeddings"
OWN_CODE = "own code"  # Experts, and a Linear with a forward of its own.
CONVOLUTION = "convolution"
CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d

# With fewer inputs or outputs, quantizing a token takes as long as multiplying it.
_NARROWEST = 64
_FEWEST_CHANNELS, _FEWEST_FILTERS = 32, 16  # Of a convolution, which pads them to 64 and 16.
# With fewer products for each number that it reads or writes, floats are as quick.
_FEWEST_PRODUCTS = 96
_SMALLEST_VOCABULARY = 8192  # Of a head that only its name shows.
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
_NO_TOKENS = re.compile(r"pos|wpe|token_type|codebook|quantiz", re.IGNORECASE)


class Use(NamedTuple):
    """What a module does with its weights."""

    kind: str
    weights: tuple[str, ...] = ("weight",)
    transposed: bool = False


def is_transposed(module: nn.Module) -> bool | None:
    """None for a module that does not simply multiply by a weight of its own."""
    has_weight = "weight" in dict(module.named_parameters(recurse=False))
    return is_transposed_by(type(module).forward) if has_weight else None


@run_while_tracing
def is_transposed_by(forward: Any) -> bool | None:
    name = f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}"
    return None if hasattr(forward, "__wrapped__") else _TRANSPOSED.get(name)


def why_not_convolved(shape: Sequence[int], groups: int) -> str | None:
    if groups > 1:
        return "a depthwise or grouped convolution"
    is_wide = shape[0] >= _FEWEST_FILTERS and shape[1] >= _FEWEST_CHANNELS
    products = min(shape[:2]) * math.prod(shape[2:])
    return None if is_wide and products >= _FEWEST_PRODUCTS else "too narrow"


def uses(modules: Mapping[str, nn.Module], prefix: str = "") -> dict[str, Use | str]:
    """For each module that holds a matrix: its use, or why it stays float."""
    vocabularies = {id(x.weight) for x in modules.values() if isinstance(x, nn.Embedding)}
    for module in modules.values():
        if hasattr(type(module), "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError):  # The model has none.
                vocabularies.add(id(module.get_output_embeddings().weight))  # type: ignore[operator]

    def use_of(name: str, module: Any, matrices: dict[str, nn.Parameter]) -> Use | str:
        around, _, own = name.rpartition(".")
        parent, weight = modules.get(around), matrices.get("weight")
        if isinstance(module, CONVOLUTIONS) and weight is not None:
            return why_not_convolved(weight.shape, module.groups) or Use(CONVOLUTION)
        if isinstance(module, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
            return "a transposed convolution"
        matrices = {key: x for key, x in matrices.items() if min(x.shape[-2:]) >= _NARROWEST}
        stacks = tuple(key for key, x in matrices.items() if x.ndim == 3 and "bias" not in key)
        if stacks and "expert" in f"{own} {type(module).__name__}".lower():
            calls_linear = "linear" in getattr(
                getattr(module.forward, "__code__", 0), "co_names", ()
            )
            return Use(OWN_CODE, stacks, getattr(module, "is_transposed", not calls_linear))
        transposed = is_transposed(module)
        is_a_layer = transposed is not None or isinstance(module, nn.Linear | nn.Embedding)
        if weight is None or not is_a_layer or isinstance(parent, nn.MultiheadAttention):
            return "not a linear layer"
        if "weight" not in matrices:
            return "too narrow"
        if isinstance(module, nn.Embedding):
            return (
                "not token embeddings" if _NO_TOKENS.search(name) or module.max_norm else Use(TABLE)
            )
        outputs, inputs = weight.shape[:: -1 if transposed else 1]
        is_head = bool(_HEAD.search(name.removeprefix(f"{prefix}.")))
        if id(weight) in vocabularies or (own == "lm_head" and outputs >= _SMALLEST_VOCABULARY):
            return "a task's head" if transposed is None else Use(HEAD, transposed=transposed)
        if is_head:
            return "a task's head"
        if _ROUTER.search(f"{name} {type(parent).__name__}") or (
            own in _GATES and outputs < inputs
        ):
            return "a router"
        return Use(OWN_CODE) if transposed is None else Use(LINEAR, transposed=transposed)

    found = {}
    for name, module in modules.items():
        own = module.named_parameters(recurse=False)
        if matrices := {key: x for key, x in own if not nn.parameter.is_lazy(x) and x.ndim > 1}:
            found[name] = use_of(name, module, matrices)
    return found


def suited(modules: Mapping[str, nn.Module], prefix: str = "") -> set[str]:
    """The names of the layers that a plan may give 8 bits."""
    found = uses(modules, prefix).items()
    return {name for name, use in found if isinstance(use, Use) and use.kind in (LINEAR, OWN_CODE)}
