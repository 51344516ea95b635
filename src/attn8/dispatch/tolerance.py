"""Runs a call in ever finer precisions, until a sample of its rows is within the tolerance."""

from dataclasses import replace

import torch

from attn8.backends.protocol import Backend, Measured, SkipsWork
from attn8.numerics.blocks import mask_of
from attn8.numerics.exact import exact
from attn8.numerics.inputs import float_inputs
from attn8.spec.problem import Operand, Problem
from attn8.spec.recipe import LEAST_ERRORS, MEASURED_SHARE

_SAMPLE_ROWS = 64
_GOLDEN_RATIO = 0.618034


def run_within(backend: Backend, problem: Problem, tolerance: float) -> Measured | None:
    """None if only exact attention would do. The problem's precision is the first to try."""
    names = list(LEAST_ERRORS)
    precisions = [x for x in names[names.index(problem.precision) :] if LEAST_ERRORS[x] < tolerance]
    if isinstance(backend, SkipsWork):
        measured = backend.run_within(problem, tolerance, precisions)
        if measured is not None:
            return measured if measured.error <= tolerance else None
    rows, want = _exact_sample(problem)
    for precision in precisions:
        result = backend.run(replace(problem, precision=precision, tolerance=None))
        if (error := _worst_error(result[0][:, :, rows], want)) <= MEASURED_SHARE * tolerance:
            return Measured(result, precision, 1.0, error)
    return None


def _exact_sample(problem: Problem) -> tuple[list[int], torch.Tensor]:
    """One row from each equal stretch, placed so that no period in the data lines up with them."""
    count = min(_SAMPLE_ROWS, problem.queries)
    places = (i + (i + 1) * _GOLDEN_RATIO % 1 for i in range(count))
    rows = [int(place * problem.queries / count) for place in places]
    query, key, value = float_inputs(problem, torch.float32)
    masks = [mask_of(problem, slice(row, row + 1), slice(0, problem.keys)) for row in rows]
    sample = replace(
        problem, query=Operand(query[:, :, rows]), key=Operand(key), value=Operand(value),
        mask=None if masks[0] is None else torch.cat(masks, 2),  # type: ignore[arg-type]
        out_dtype=torch.float32, left=None, right=None, cos=None, sin=None, return_lse=False,
    )  # fmt: skip
    return rows, exact(sample, may_read_values=True)[0]


def _worst_error(got: torch.Tensor, want: torch.Tensor) -> float:
    """Of any head. Rows that exact attention cannot give either do not count."""
    counts = want.isfinite().all(-1, keepdim=True)
    got, want = (x.double().where(counts, 0.0) for x in (got, want))
    misses, sizes = ((x.square().sum((2, 3))) for x in (got - want, want))
    return float((misses / sizes).where(misses != 0, 0.0).nan_to_num(torch.inf).max().sqrt())
