"""The low-precision recipe in float64: what a kernel computes, less its shortcuts for speed."""

import functools
from collections.abc import Callable

import torch

from attn8.numerics.blocks import blocks, mask_of
from attn8.numerics.exact import Result, by_sequence, written_out
from attn8.numerics.inputs import float_inputs
from attn8.spec.problem import Problem
from attn8.spec.recipe import FINEST, PADDING_BIAS, RECIPES, Recipe

TILE = 64
LARGEST_E4M3 = 448.0

Rounder = Callable[[torch.Tensor, int], torch.Tensor]


def emulate(problem: Problem) -> Result:
    if problem.query_offsets is not None:
        return by_sequence(problem, emulate)
    query, key, value = float_inputs(problem, torch.float64)
    if problem.empty:
        return written_out(problem, query, key, lambda weights, keys: weights @ value[:, :, keys])
    finite = value.isfinite().all(-1, keepdim=True)
    key, value = key.where(finite, torch.nan), value.where(finite, 0.0)
    seen = _seen_keys(problem)

    query, key = _round_scores(problem, query, key, seen)
    round_values, round_weights = _value_rounders(problem)
    value, centre = _centre(value, seen, smallest=0.6)
    # The jitter keeps equal values and equal weights from all rounding alike.
    jitter = torch.arange(problem.keys, device=problem.device) * 39 % TILE / (8 * TILE)
    size = value.abs().amax(-1, keepdim=True).clamp_min(1e-300) * jitter.exp2()[:, None]
    padding = -problem.keys % TILE
    tiles = torch.nn.functional.pad(value / size, (0, 0, 0, padding)).unflatten(2, (-1, TILE))
    codes = round_values(tiles, -2).flatten(2, 3)
    centre_of_each_key = centre.expand_as(value)

    def weigh_values(weights: torch.Tensor, keys: slice) -> torch.Tensor:
        weights = torch.nn.functional.pad(weights, (keys.start, problem.keys - keys.stop))
        sized = torch.nn.functional.pad(weights * size.mT, (0, padding)).unflatten(-1, (-1, TILE))
        return round_weights(sized, -1).flatten(-2) @ codes + weights @ centre_of_each_key

    return written_out(problem, query, key, weigh_values)


def _recipe(problem: Problem) -> Recipe:
    usual = RECIPES[problem.precision]
    return FINEST if problem.queries * problem.head_sizes[1] < usual.fewest_outputs else usual


def to_int(x: torch.Tensor, axis: int, top: int) -> torch.Tensor:
    step = x.abs().amax(axis, keepdim=True).clamp_min(1e-300) / top
    return (x / step).round() * step


def to_e4m3(x: torch.Tensor, axis: int) -> torch.Tensor:
    step = x.abs().amax(axis, keepdim=True).clamp_min(1e-300) / LARGEST_E4M3
    return (x / step).to(torch.float8_e4m3fn).to(x.dtype) * step


def _value_rounders(problem: Problem) -> tuple[Rounder, Rounder]:
    if _recipe(problem).values == "fp8":
        return to_e4m3 if problem.value.descale is None else lambda x, _: x, to_e4m3
    if _recipe(problem).values == "int16":
        return functools.partial(to_int, top=4095), functools.partial(to_int, top=8191)
    return functools.partial(to_int, top=127), _to_bytes_without_drift


def _to_bytes_without_drift(weights: torch.Tensor, axis: int) -> torch.Tensor:
    """Where a tile's weights round mostly one way, their fractions are multiplied too."""
    rounded = to_int(weights, axis, 255)
    drift = (rounded - weights).sum(axis, keepdim=True).abs()
    drifted = (drift > 8 / 255 * weights.amax(axis, keepdim=True)) & (
        drift > 0.02 * weights.sum(axis, keepdim=True)
    )
    return to_int(weights, axis, 255 * 31).where(drifted, rounded)


def _seen_keys(problem: Problem) -> torch.Tensor:
    """[batch, key heads, keys, 1]: whether some query sees the key as more than padding."""
    batch, heads = problem.query.data.shape[:2]
    seen = torch.zeros(batch, heads, problem.keys, dtype=torch.bool, device=problem.device)
    for rows, keys in blocks(problem):
        mask = mask_of(problem, rows, keys)
        if mask is None:
            seen[:] = True
        else:
            seen[..., keys] |= (mask if mask.dtype == torch.bool else mask > PADDING_BIAS).any(2)
    return torch.unflatten(seen, 1, (-1, problem.group)).any(2)[..., None]


def _ordinary(x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    """The seen tokens that are finite and no outliers."""
    norm: torch.Tensor = x.norm(dim=-1, keepdim=True)
    usable = seen & norm.isfinite()
    return usable & (norm <= 4 * norm.where(usable, torch.nan).nanmedian(-2, keepdim=True).values)


def _mean(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return x.where(rows, 0.0).sum(-2, keepdim=True) / rows.sum(-2, keepdim=True).clamp_min(1)


def _centre(
    x: torch.Tensor, seen: torch.Tensor, smallest: float = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens less their centres, and those centres.

    A centre is zero for a token that it would enlarge, and in a channel where it is under
    `smallest` times the spread.
    """
    ordinary = _ordinary(x, seen)
    mean = _mean(x, ordinary)
    mean = mean * (mean.abs() >= smallest * _mean((x - mean).abs(), ordinary))
    centre = mean * (x.norm(dim=-1, keepdim=True) >= mean.norm(dim=-1, keepdim=True) / 4)
    return x - centre, centre


def _channel_sizes(x: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
    sizes = _mean(x.abs(), _ordinary(x, seen))
    return sizes.maximum(sizes.mean(-1, keepdim=True) / 16).clamp_min(1e-100)


def hadamard(width: int) -> torch.Tensor:
    """An orthonormal matrix of Hadamard blocks, with irregular signs."""
    blocks, left = [], width
    while left:
        block = torch.ones(1, 1, dtype=torch.float64)
        while 2 * len(block) <= min(left, 64):
            block = torch.kron(block.new_tensor([[1, 1], [1, -1]]) / 2**0.5, block)
        blocks.append(block)
        left -= len(block)
    signs = torch.tensor([1 - 2 * (0xD1B54A32D192ED03 >> c % 64 & 1) for c in range(width)])
    return signs[:, None] * torch.block_diag(*blocks)  # type: ignore[no-any-return]


def _round_scores(
    problem: Problem, query: torch.Tensor, key: torch.Tensor, seen: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Q, scaled, and K, with further channels that carry the terms of centring unrounded."""
    every_query = torch.ones_like(query[..., :1], dtype=torch.bool)
    shape = query.shape
    grouped = (shape[0], key.shape[1], -1, shape[3])
    query, query_centre = (x.reshape(grouped) for x in _centre(query * problem.scale, every_query))
    key, key_centre = _centre(key, seen)
    every_query = every_query.reshape(*grouped[:3], 1)

    balance = (_channel_sizes(key, seen) / _channel_sizes(query, every_query)).sqrt()
    rotation = hadamard(shape[3]).to(query.device)
    rounded = _round_pair(problem, query * balance @ rotation, key / balance @ rotation, seen)
    full_query = torch.cat([rounded[0], query_centre, query + query_centre], -1)
    return full_query.reshape(*shape[:3], -1), torch.cat([rounded[1], key, key_centre], -1)


def _round_pair(
    problem: Problem, query: torch.Tensor, key: torch.Tensor, seen: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    recipe = _recipe(problem)
    if recipe.scores == "fp8":
        return (
            to_e4m3(query, -1) if problem.query.descale is None else query,
            to_e4m3(key, -1) if problem.key.descale is None else key,
        )

    def worst(x: torch.Tensor, order: float) -> torch.Tensor:
        return x.norm(order, -1, keepdim=True).nan_to_num(0, 0).amax(-2, keepdim=True)  # type: ignore[no-any-return]

    visible = key.where(seen, 0.0)
    noise_per_step = torch.hypot(
        worst(query, torch.inf) * worst(visible, 2), worst(visible, torch.inf) * worst(query, 2)
    )
    rounded_query, rounded_key = query, key
    for top in (32767,) if recipe.scores == "int16" else (32767, 127):
        resolves = noise_per_step / top / 12**0.5 <= recipe.noise_limit
        rounded_query = to_int(query, -1, top).where(resolves, rounded_query)
        rounded_key = to_int(key, -1, top).where(resolves, rounded_key)
    return rounded_query, rounded_key
