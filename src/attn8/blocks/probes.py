"""The random arguments, weights, cache and attention on which a block is checked."""

import math
from typing import Any

import torch
from torch import Tensor

from attn8.blocks.capture.recorder import Recorder, Traced
from attn8.blocks.graph import Node
from attn8.blocks.program import Stage
from attn8.blocks.weights import NativeLayer, Setting, Weights
from attn8.dispatch.caller import Caller
from attn8.spec.weight_format import Form
from attn8.torch_private import builtin_sdpa
from attn8.weights import coding

SETTING = Setting("auto", Caller())
_BIAS = 0.3


def _noise(shape: Any, dtype: Any, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)


def argument(like: Traced, shape: list[int], seed: int) -> Tensor:
    dtype: Any = like.node.dtype
    if dtype.is_floating_point:
        x = _noise(shape, dtype, seed)
    else:
        x = (_noise(shape, torch.float32, seed) < 0.5).to(dtype)
        x[(..., 0) if shape else ()] = 1  # As a mask, it leaves each query a key.
    return x if like.kind is Tensor else torch.nn.Parameter(x, requires_grad=False)


def weights_for(captured: Recorder) -> dict[int, Tensor]:
    """By the id of each weight that steps read: one in which nothing is small."""
    layers = [node.args for node in captured.graph.nodes if node.op == "linear"]
    matrices, biases = {x[1]: x[3] for x in layers}, {x[2] for x in layers}
    found = {}
    for seed, node in enumerate(captured.graph.nodes):
        if node.op != "bound" or node.dtype is None or not node.dtype.is_floating_point:
            continue
        shape: Any = node.shape
        if node in matrices:  # Each row is the last one shifted, which takes no memory.
            row = _noise(sum(shape), node.dtype, seed) / math.sqrt(shape[not matrices[node]])
            own = row.as_strided(shape, (1, 1))
        elif node in biases:
            own = _BIAS * _noise(shape, node.dtype, seed)
        else:  # Positive, since it may be a variance.
            own = 0.5 + _noise(shape, node.dtype, seed).sigmoid()
        found[id(captured.value_of(node))] = own
    return found


def bound_for(recorder: Recorder, stand_ins: dict[int, Tensor]) -> list[Any]:
    """What a real run has bound to its graph, with stand-ins for all that is the user's."""
    nodes, own = recorder.graph.nodes, dict[Node, Any]()
    for node in nodes:
        if node.op.endswith("_cache"):
            own[node.args[0]] = ProbeLayer(
                [x for x in nodes if x.op == "item" and x.args[0] is node]
            )
        elif node.op == "host_attention" and node.args[5] is None:
            own[node.args[6]] = attention
        elif node.op == "collect":
            own[node.args[0]] = lambda *_: None
    values = {node: recorder.value_of(node) for node in nodes if node.op == "bound"}
    return [own.get(node) or stand_ins.get(id(x), x) for node, x in values.items()]


def native_weights(operands: list[Any], stages: list[Stage], is_exact: bool) -> Weights:
    """If exact, every token is multiplied with the floats, so that rounding can hide no fault."""
    layers, codes = {}, dict[Any, Tensor]()
    for own in (x for stage in stages for x in stage.layers):
        weight = operands[own.weight.number]
        form = Form.of(weight, own.transposed, False)
        if (key := form if is_exact else own) not in codes:
            codes[key] = coding.encode(weight, form)
        floats, bias = (
            weight.T if own.transposed else weight,
            own.bias and operands[own.bias.number],
        )
        layers[own] = NativeLayer(codes[key], floats, bias, 0.0 if is_exact else math.inf)
    return Weights(operands, layers)


def attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    """For a host's function that attn8 only calls. A probe must not reach what that may keep."""
    out = builtin_sdpa(query, key, value, enable_gqa=True).transpose(1, 2).contiguous()
    return out, query.new_zeros((*query.shape[:3], key.shape[2]))


class ProbeLayer:
    """A layer of a cache, which ends up holding tensors like these."""

    def __init__(self, like: list[Node]) -> None:
        self._like = like

    def read(self, cache: Any) -> list[Tensor]:
        return [_noise(x.shape, x.dtype, seed) for seed, x in enumerate(self._like)]

    def update(self, cache: Any, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
        both = self.read(cache)
        for whole, new in zip(both, (key, value), strict=True):
            whole[:, :, -new.shape[2] :] = new
        return both

    def held(self, cache: Any, *_: Any) -> list[Tensor]:
        return self.read(cache)

    def mark(self, *_: Any) -> None:
        pass
