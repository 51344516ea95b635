"""The attention backend "attn8" of diffusers, with context parallelism. Importing this adds it."""

import functools
from typing import Any

import torch
from diffusers.models import attention_dispatch
from torch import Tensor
from torch.nn.functional import pad

from attn8.dispatch.attention import shaped, solve
from attn8.intercept.handler import Handler
from attn8.intercept.mode import active_handler
from attn8.spec.describe import describe

_MASK_CHANNELS = 16  # One carries the mask. The others keep the rows aligned.
# The ring cannot merge an infinite LSE, and a lower one would round the other chunks' away.
_LOWEST_LSE = -(2.0**15)


def _add_name(name: str) -> Any:
    """diffusers looks its backends up in an enum, which has no public way to grow."""
    names: Any = attention_dispatch.AttentionBackendName
    member: Any = str.__new__(names, name)
    member._name_, member._value_ = name.upper(), name
    type.__setattr__(names, member.name, member)
    names._member_map_[member.name] = names._value2member_map_[name] = member
    names._member_names_.append(member.name)
    return member


def _attend(
    handler: Handler | None, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Any:
    """Of [batch, tokens, heads, channels]. Within an applied model, as `apply` was told."""
    if handler is not None:
        options |= handler.options
    problem, leading = describe(*(x.transpose(1, 2) for x in (query, key, value)), **options)
    result = (
        solve(problem, handler.method.backend, handler.caller) if handler else solve(problem, None)
    )
    out = shaped(result, leading, problem.return_lse)
    return tuple(x.transpose(1, 2) for x in out) if problem.return_lse else out.transpose(1, 2)


def _with_mask_in_the_keys(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> list[Tensor]:
    """diffusers gives every chunk of the ring one mask, and Ulysses reorders the keys under it.

    As a channel of the keys, the mask goes wherever they do.
    """
    if mask.ndim != 4 or mask.shape[2:] != (1, key.shape[1]):
        raise ValueError(
            f"with context parallelism, attn8 takes a mask of this rank's keys, such as "
            f"{(len(key), 1, 1, key.shape[1])}; this one has shape {tuple(mask.shape)}"
        )
    if mask.dtype not in (torch.bool, key.dtype):
        raise TypeError(f"the mask is {mask.dtype}; pass a boolean one, or one of {key.dtype}")
    padded = [pad(x, (0, _MASK_CHANNELS)) for x in (query, key, value)]
    bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
    padded[1][..., -1] = bias[:, :, 0].transpose(1, 2)
    return padded


def _attend_to_chunk(
    handler: Handler | None, has_mask: bool, _context: Any, query: Tensor, key: Tensor,
    value: Tensor, _mask: None, dropout_p: float, is_causal: bool, scale: float | None,
    enable_gqa: bool, return_lse: bool, **_: Any,
) -> Any:  # fmt: skip
    options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    if has_mask:
        options["attn_mask"] = key[..., -1].transpose(1, 2)[:, :, None].contiguous()
        query, key, value = (x[..., :-_MASK_CHANNELS] for x in (query, key, value))
    result = _attend(
        handler, query, key, value, **options, enable_gqa=enable_gqa, return_lse=return_lse
    )
    out = result[0] if return_lse else result
    out = pad(out, (0, _MASK_CHANNELS)) if has_mask else out
    return (out, result[1].clamp_min(_LOWEST_LSE)) if return_lse else out


def _no_backward(*_: Any, **__: Any) -> None:
    raise NotImplementedError(
        "attn8 has no gradients under context parallelism; use another backend"
    )


@attention_dispatch._AttentionBackendRegistry.register(  # type: ignore[untyped-decorator]
    _add_name("attn8"), supports_context_parallel=True
)
def attn8_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, scale: float | None = None,
    enable_gqa: bool = False, return_lse: bool = False, _parallel_config: Any = None,
) -> Any:  # fmt: skip
    handler = active_handler()
    if attn_mask is not None and attn_mask.shape == key.shape[:2]:
        attn_mask = attn_mask[:, None, None]
    if _parallel_config is None:
        options = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
        options |= {"scale": scale, "enable_gqa": enable_gqa, "return_lse": return_lse}
        return _attend(handler, query, key, value, **options)

    width, has_mask = value.shape[3], attn_mask is not None
    if attn_mask is not None:
        query, key, value = _with_mask_in_the_keys(query, key, value, attn_mask)
    result = attention_dispatch._templated_context_parallel_attention(
        query, key, value, None, dropout_p, is_causal, scale, enable_gqa, return_lse,
        forward_op=functools.partial(_attend_to_chunk, handler, has_mask), backward_op=_no_backward,
        _parallel_config=_parallel_config,
    )  # fmt: skip
    return (result[0][..., :width], result[1]) if return_lse else result[..., :width]
