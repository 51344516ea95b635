"""The operators that attn8 recognises, under all the names that torch has for them."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from attn8.spec.stand_in import NEED_NO_VALUES
from attn8.torch_private import run_while_tracing

PRODUCTS = ("matmul", "baddbmm", "einsum")
# The result of one of these may share its input's memory.
ALIASING = ("reshape", "transpose", "permute", "cast", "dropout")
METADATA = "metadata"

_SPELLINGS = {
    "matmul": "matmul __matmul__ bmm mm",
    "baddbmm": "baddbmm",
    "einsum": "einsum",
    "add": "add __add__ __radd__",
    "sub": "sub __sub__",
    "mul": "mul multiply __mul__ __rmul__",
    "div": "div divide true_divide truediv __truediv__",
    "masked_fill": "masked_fill",
    "where": "where",
    "tanh": "tanh",
    "softmax": "softmax",
    "dropout": "dropout",
    "mean": "mean",
    "clone": "clone",
    "cast": "to type type_as float half bfloat16 contiguous detach",
    "reshape": "view reshape flatten unflatten squeeze unsqueeze",
    "transpose": "transpose swapaxes",
    "permute": "permute",
}
FOLLOWED = frozenset(_SPELLINGS)  # Those of written-out attention.
_SPELLINGS |= {
    "linear": "linear addmm",
    "index": "getitem __getitem__",
    "neg": "neg __neg__",
    "join": "cat concat stack",
    "split": "chunk split split_with_sizes unbind",
    "expand": "expand",
    "pow": "pow __pow__ square",
    **{name: name for name in ("sqrt", "rsqrt", "sigmoid", "silu", "gelu", "relu")},
    **{name: name for name in ("layer_norm", "rms_norm")},
}
_IN_PLACE = {
    "add": "add_ iadd __iadd__",
    "sub": "sub_ isub __isub__",
    "mul": "mul_ imul __imul__",
    "div": "div_ itruediv __itruediv__ __idiv__",
    "masked_fill": "masked_fill_",
    "tanh": "tanh_",
    "index": "setitem __setitem__",
}
# In their order. An operation that is not here takes any arguments, and its result tells the rest.
_PARAMETERS = {
    "matmul": ("input", "other"),
    "baddbmm": ("input", "batch1", "batch2", "beta", "alpha"),
    "add": ("input", "other", "alpha"),
    "sub": ("input", "other", "alpha"),
    "mul": ("input", "other"),
    "div": ("input", "other"),
    "masked_fill": ("input", "mask", "value"),
    "where": ("condition", "input", "other"),
    "tanh": ("input",),
    "softmax": ("input", "dim", "dtype", "_stacklevel"),
    "dropout": ("input", "p", "training", "inplace"),
    "transpose": ("input", "dim0", "dim1"),
}


class Operation(NamedTuple):
    name: str
    in_place: bool
    given: dict[str, Any]


def _functions() -> dict[Any, tuple[str, bool]]:
    found = dict.fromkeys(NEED_NO_VALUES, (METADATA, False))
    for table in (_SPELLINGS, _IN_PLACE):
        for name, spellings in table.items():
            for spelling in spellings.split():
                for home in (torch, Tensor, functional, operator):
                    if callable(function := getattr(home, spelling, None)):
                        found[function] = name, table is _IN_PLACE
    return found


FUNCTIONS = _functions()


@run_while_tracing
def meaning(function: Any) -> tuple[str, bool]:
    """The operation's name, or an empty one, and whether it writes to its input."""
    return FUNCTIONS.get(function, ("", False))


def function_of(node: Any) -> Any:
    """What a node of a graph calls, if anything."""
    if isinstance(node, Node) and node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    return node.target if isinstance(node, Node) and node.op == "call_function" else None


def bind(function: Any, args: Any, kwargs: dict[str, Any]) -> Operation | None:
    """None unless the function and all of its arguments are known."""
    name, in_place = meaning(function)
    if name not in FOLLOWED or not args or "out" in kwargs:
        return None
    if name not in _PARAMETERS:
        return Operation(name, in_place, {"input": args[0], "rest": (*args[1:], *kwargs.values())})
    parameters = _PARAMETERS[name]
    if function is Tensor.where:
        parameters = ("input", "condition", "other")
    # Old signatures put alpha or beta before the tensors.
    most = len(parameters) - ("alpha" in parameters) - ("beta" in parameters)
    if len(args) > most or not all(keyword in parameters for keyword in kwargs):
        return None
    return Operation(name, in_place, {**{parameters[i]: x for i, x in enumerate(args)}, **kwargs})
