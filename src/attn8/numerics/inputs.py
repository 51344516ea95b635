"""The float values that a problem's operands stand for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch

from attn8.spec.problem import PER_PACKED_TOKEN, Operand, Problem
from attn8.spec.quantized import per_token


def float_inputs(
    problem: Problem, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Q, K and V, dequantized and rotated."""
    query, key, value = (_values(operand, dtype) for operand in problem.operands)
    if problem.cos is not None and problem.sin is not None:
        query = rotate(query, problem.cos, problem.sin, problem.interleaved, problem.diagonal)
        key = rotate(key, problem.cos, problem.sin, problem.interleaved)
    return query, key, value


def _values(operand: Operand, dtype: torch.dtype) -> torch.Tensor:
    if operand.descale is None:
        return operand.data if operand.data.dtype == dtype else operand.data.to(dtype)
    descale = per_token(operand.descale, operand.block, operand.data.shape[2])
    return ((operand.data.float() - operand.zero_point) * descale).to(dtype)


def rotate(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool, first: int = 0
) -> torch.Tensor:
    width, positions = cos.shape[-1], slice(first, first + x.shape[-2])
    part = x[..., :width].to(torch.promote_types(x.dtype, torch.float32))
    if interleaved:
        partner = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-part[..., width // 2 :], part[..., : width // 2]], -1)
    rotated = (part * cos[..., positions, :] + partner * sin[..., positions, :]).to(x.dtype)
    return rotated if width == x.shape[-1] else torch.cat([rotated, x[..., width:]], -1)


def read_offsets(problem: Problem) -> tuple[list[int], list[int]]:
    """Where the packed sequences begin and end, checked. Empty for a plain batch."""
    if problem.query_offsets is None or problem.key_offsets is None:
        return [], []
    queries = _checked_offsets("cu_seqlens_q", problem.query_offsets, problem.queries)
    keys = _checked_offsets("cu_seqlens_k", problem.key_offsets, problem.keys)
    for name, operand, offsets in zip(
        ("query", "key", "value"), problem.operands, (queries, keys, keys), strict=True
    ):
        if operand.descale is None or operand.block == PER_PACKED_TOKEN:
            continue
        longest = max((end - start for start, end in pairwise(offsets)), default=0)
        blocks = -(-longest // operand.block)
        if operand.descale.shape[2] < blocks:
            given = tuple(operand.descale.shape[:3])
            raise ValueError(
                f"{name}'s descale has shape {given}; expected {(*given[:2], blocks)} for "
                f"block={operand.block} and a longest sequence of {longest}"
            )
    return queries, keys


def _checked_offsets(name: str, tensor: torch.Tensor, tokens: int) -> list[int]:
    offsets: list[int] = tensor.tolist()
    if offsets[0] != 0 or offsets[-1] != tokens:
        raise ValueError(
            f"{name} runs from {offsets[0]} to {offsets[-1]}; it must run from 0 to {tokens}, "
            "the number of tokens"
        )
    for index, (start, end) in enumerate(pairwise(offsets)):
        if end < start:
            raise ValueError(f"{name} falls from {start} to {end} at {index}; it must never fall")
    return offsets


def sequences(problem: Problem) -> Iterator[Problem]:
    """Each packed sequence as a problem of its own."""
    query_offsets, key_offsets = read_offsets(problem)
    spans = zip(pairwise(query_offsets), pairwise(key_offsets), strict=True)
    for index, (queries, keys) in enumerate(spans):
        yield replace(
            problem,
            query=_cut(problem.query, index, slice(*queries)),
            key=_cut(problem.key, index, slice(*keys)),
            value=_cut(problem.value, index, slice(*keys)),
            query_offsets=None,
            key_offsets=None,
        )


def _cut(operand: Operand, index: int, tokens: slice) -> Operand:
    data, descale = operand.data[:, :, tokens], operand.descale
    if descale is None:
        return Operand(data)
    if operand.block == PER_PACKED_TOKEN:
        return Operand(data, descale[:, :, tokens], 1, operand.zero_point)
    return replace(operand, data=data, descale=descale[index : index + 1])
