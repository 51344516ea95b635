"""One arm on one kernel case, inside a worker."""

import hashlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from attn8.dispatch.attention import attention
from attn8.dispatch.prepare import prepare
from attn8.dispatch.record import record
from attn8.lab.bench.config import KernelCase
from attn8.lab.measure import arms
from attn8.lab.measure.peers import Inputs, UnavailableError
from attn8.lab.measure.runtimes import RUNTIMES
from attn8.lab.measure.usage import peak_extra_bytes
from attn8.numerics.metrics import relative_error
from attn8.numerics.quantize import quantize
from attn8.timing import time_call

_CHECKED_ROWS = 64
_BEYOND_ANY_GPU_CACHE = 2**28


def output_hash(out: torch.Tensor) -> str:
    return hashlib.sha256(out.contiguous().cpu().view(torch.uint8).numpy().data).hexdigest()[:12]


class KernelBench:
    def __init__(self, case: KernelCase, arm: str, device: torch.device) -> None:
        self._case, self._device = case, device
        inputs = generate(case, device)
        copies = 1
        if device.type != "cpu":
            copies = min(
                64, math.ceil(_BEYOND_ANY_GPU_CACHE / sum(x.nbytes for x in inputs.tensors))
            )
        self._inputs = inputs
        others = [_with(inputs, [x.clone() for x in inputs.tensors]) for _ in range(copies - 1)]
        self._calls = itertools.cycle([_bind(case, arm, x) for x in (inputs, *others)])

    def facts(self) -> dict[str, Any]:
        with record() as calls:
            out = next(self._calls)()
        if calls and calls[0].backend == "torch":
            raise UnavailableError(f"it fell back to exact attention: {calls[0].fallback}")
        batch, heads, queries, keys, width = self._case.sizes
        diagonal = min(queries, keys)
        scores = queries * keys
        if self._case.causal:
            scores = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys
        return {
            "kernel": calls[0].kernel if calls else None,
            "error": self._error(out),
            "density": calls[0].density if calls and calls[0].estimated_error else None,
            "hash": output_hash(out),
            "operations": 4 * batch * heads * scores * width,
            "peak_bytes": peak_extra_bytes(next(self._calls), self._device),
        }

    def sample(self) -> dict[str, float]:
        return {"seconds": time_call(next(self._calls), self._device)}

    def _error(self, out: torch.Tensor) -> float:
        """Against float64, on evenly spaced rows of the first and the last head."""
        x = self._inputs
        if self._case.fp8_inputs:
            x = _with(x, [quantize(tensor).dequantize() for tensor in x.tensors])
        queries, keys = x.query.shape[2], x.key.shape[2]
        rows = torch.linspace(
            0, queries - 1, min(queries, _CHECKED_ROWS), device=self._device
        ).long()
        errors = []
        for end in (0, -1):
            query, key, value = (tensor[end, end].double() for tensor in x.tensors)
            mask = None if x.mask is None else x.mask[end, end].expand(queries, keys)[rows]
            if x.causal:
                mask = torch.arange(keys, device=self._device) <= rows[:, None]
            want = attention(query[rows], key, value, mask, precision="exact")
            errors.append(relative_error(out[end, end, rows], want))
        return max(errors)


def _with(inputs: Inputs, tensors: list[torch.Tensor]) -> Inputs:
    return replace(inputs, query=tensors[0], key=tensors[1], value=tensors[2])


def generate(case: KernelCase, device: torch.device) -> Inputs:
    if case.activations is not None:
        return _from_model(case, device)
    batch, heads, queries, keys, width = case.sizes
    torch.manual_seed(0)
    options: dict[str, Any] = {"dtype": arms.DTYPES[case.dtype], "device": device}
    query = torch.randn(batch, heads, queries, width, **options)
    key, value = torch.randn(2, batch, case.kv_heads or heads, keys, width, **options)
    mask = None
    if case.mask == "padding":
        mask = (torch.arange(keys, device=device) < keys - keys // 100).view(1, 1, 1, keys)
    elif case.mask == "dense":
        mask = torch.rand(1, 1, queries, keys, device=device) > 0.1
    elif case.mask == "additive":
        mask = torch.randn(1, 1, queries, keys, **options)
    return Inputs(query, key, value, mask, case.causal)


def describe_activations(model: str, layer: int | None, length: int | None) -> dict[str, Any]:
    """The settings of the case that these activations make."""
    return _settings_of(_activations(model, layer, length))


def _activations(name: str, layer: int | None, length: int | None) -> Inputs:
    from attn8.lab.measure.activations import call_of_layer

    problem = call_of_layer(name, layer, length)
    query, key, value = (x.data for x in problem.operands)
    if {x.name for x in problem.options} - {"right"} or key.shape != value.shape:
        raise ValueError(f"that layer of {name} has a mask or other options; choose another")
    query = query * (problem.scale * query.shape[3] ** 0.5)  # Not every arm takes a scale.
    return Inputs(query, key, value, None, problem.right is not None)


def _settings_of(x: Inputs) -> dict[str, Any]:
    shape = ",".join(map(str, (*x.query.shape[:3], *x.key.shape[2:])))
    return {"shape": shape, "kv_heads": x.key.shape[1], "causal": x.causal}


def _from_model(case: KernelCase, device: torch.device) -> Inputs:
    x = _activations(case.activations or "", case.layer, case.length)
    found = _settings_of(x)
    if (case.shape, case.kv_heads or case.sizes[1], case.causal) != tuple(found.values()):
        raise UnavailableError(f"those activations need the settings {found}")
    return _with(x, [tensor.to(device, arms.DTYPES[case.dtype]) for tensor in x.tensors])


def _bind(case: KernelCase, arm: str, x: Inputs) -> Callable[[], Any]:
    coded = [quantize(tensor) for tensor in x.tensors] if case.fp8_inputs else None
    options = arms.own_options(arm)
    if "linear" in options if options else arm not in arms.FOR_KERNELS:
        raise UnavailableError("it is measured on models only")
    if options is not None:
        if case.prepared and "tolerance" in options:
            raise UnavailableError("with a tolerance, preparing is the whole call")
        arguments: list[Any] = [*(coded or x.tensors), x.mask, 0.0, x.causal, None, x.grouped]
        options["backend"] = case.backend
        return (
            prepare(*arguments, **options).run
            if case.prepared
            else partial(attention, *arguments, **options)
        )
    if arm in RUNTIMES:
        if coded:
            raise UnavailableError("it is not measured on FP8 inputs")
        return RUNTIMES[arm](x)
    peer = arms.peer(arm, x.query.device)
    if coded:
        return lambda: peer(_with(x, [tensor.dequantize(x.query.dtype) for tensor in coded]))
    return partial(peer, x)
