"""attn8.attention."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from attn8.backends.protocol import Tensors
from attn8.dispatch import op
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import decide, refusal, tracing_reason, training_reason
from attn8.dispatch.record import note_decision
from attn8.dispatch.shortcut import short_call
from attn8.numerics.exact import exact
from attn8.spec.checks import check_method
from attn8.spec.describe import Input, Shape, describe
from attn8.spec.problem import Problem, saturated
from attn8.spec.recipe import PRECISIONS
from attn8.spec.rope import Rope
from attn8.torch_private import run_while_tracing


def attention(
    query: Input,
    key: Input,
    value: Input,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    precision: str = "auto",
    causal_align: str = "top_left",
    window: Sequence[int | None] | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    rope: Rope | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    tolerance: float | None = None,
) -> Any:
    """torch's ``scaled_dot_product_attention``, name for name, in low precision.

    Args:
        precision: "auto" (int8, widened where 8 bits cannot resolve the scores), "int8", "int16",
            "fp8" or "exact".
        causal_align: "top_left", or "bottom_right" for a cached prefix. Also anchors the window.
        window: (left, right): query i sees keys i - left to i + right. None leaves a side open.
        softcap: Scores become ``softcap * tanh(score / softcap)``, before the mask.
        sinks: One logit per query head, which joins the denominator only.
        rope: Rotary embedding to apply to query and key.
        return_lse: Also return the natural log of each row's denominator, in float32.
        out_dtype: By default the query's, or bfloat16 if the query is Quantized.
        backend: Runs this one or raises. With None, a call that no kernel supports or would speed
            up runs exactly; ``attn8.record()`` says which and why.
        tolerance: The most relative L2 error of any head, rounding included, as measured on a
            sample of its rows. Within it, keys that hardly matter are pooled.

    Returns:
        The output, or (output, lse).
    """
    plain = window is None and softcap is None and sinks is None and rope is None
    plain = plain and out_dtype is None and backend is None and tolerance is None
    if plain and return_lse is False and causal_align == "top_left" and precision in PRECISIONS:
        out = short_call(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision
        )
        if out is not None:
            return out
    problem, leading = describe(
        query, key, value,
        attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale,
        enable_gqa=enable_gqa, precision=precision, causal_align=causal_align, window=window,
        softcap=softcap, sinks=sinks, rope=rope, return_lse=return_lse, out_dtype=out_dtype,
        tolerance=tolerance,
    )  # fmt: skip
    return shaped(solve(problem, backend), leading, return_lse)


def solve(problem: Problem, backend: str | None, caller: Caller | None = None) -> Tensors:
    check_method(problem.precision, backend)
    if tracing := tracing_reason():
        if problem.precision != "exact":
            _warn_of_exact_graph(tracing)
    elif (training := training_reason(problem)) is None:
        return op.run(problem, backend, caller)
    elif not torch.compiler.is_compiling():
        note_decision(decide(problem, backend), problem, caller)
    elif backend is not None and problem.precision != "exact":
        raise refusal(backend, training)
    out, lse = exact(problem)
    out = saturated(out, problem.out_dtype).to(problem.out_dtype)
    return out, out.new_empty(0) if lse is None else lse.float()


@run_while_tracing
def _warn_of_exact_graph(reason: str) -> None:
    warnings.warn(f"attn8 leaves exact attention in this graph: {reason}", stacklevel=2)


def shaped(result: Tensors, leading: Shape, return_lse: bool) -> Any:
    """Gives the results back the caller's leading axes."""
    out, lse = result
    if len(leading) != 2:
        out = out.reshape(*leading, *out.shape[2:])
    return (out, lse.reshape(out.shape[:-1])) if return_lse else out
