"""attn8.KVCache."""

from typing import Any

import torch

from attn8.dispatch.attention import attention
from attn8.numerics.token_codes import encode_tokens, rotated
from attn8.spec.checks import FLOAT_DTYPES, check_tensor, is_integer
from attn8.spec.quantized import Quantized

# Spare room when the cache grows: enough for constant time a token, and little memory.
_SPARE = 1 / 8


class KVCache:
    """Keys and values in 8 bits, [batch, heads, tokens, channels].

    Each token has its own scale, so neither chunking nor later tokens change its codes.
    """

    def __init__(self) -> None:
        # Key codes, key descales, value codes and value descales, each with tokens as axis 2.
        self._stored: list[torch.Tensor] = []
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def nbytes(self) -> int:
        """The memory held, spare room included."""
        return sum(x.nbytes for x in self._stored)

    def append(self, key: torch.Tensor, value: torch.Tensor) -> None:
        self._check_fit(key, value)
        with torch.no_grad():
            new = [*encode_tokens(rotated(key)), *encode_tokens(value)]
        end = self._length + key.shape[2]
        if not self._stored or end > self._stored[0].shape[2]:
            self._grow(new, end + int(self._length * _SPARE))
        for stored, part in zip(self._stored, new, strict=True):
            stored[:, :, self._length : end] = part
        self._length = end

    def attend(
        self,
        query: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        *,
        is_causal: bool = True,
        causal_align: str = "bottom_right",
        enable_gqa: bool = True,
        out_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> Any:
        """``attn8.attention`` on the cached tokens. By default the queries are the newest ones."""
        key, value = self._quantized()
        check_tensor("query", query)
        if query.dtype not in FLOAT_DTYPES:
            raise TypeError(f"query is {query.dtype}; pass a float tensor")
        if query.ndim != 4 or query.shape[3] != key.shape[3]:
            raise ValueError(
                f"query has shape {tuple(query.shape)}; "
                f"expected [batch, heads, queries, {key.shape[3]}]"
            )
        if options.get("rope") is not None:
            raise ValueError(
                "the cache takes no rope; rotate keys before append, and queries before attend"
            )
        return attention(
            rotated(query), key, value, attn_mask, is_causal=is_causal, causal_align=causal_align,
            enable_gqa=enable_gqa, out_dtype=out_dtype or query.dtype, **options,
        )  # fmt: skip

    def crop(self, length: int) -> None:
        """Keeps the first ``length`` tokens."""
        if not is_integer(length) or not 0 <= length <= self._length:
            raise ValueError(f"cannot crop {self._length} tokens to {length!r}")
        self._length = length

    def reorder(self, indices: torch.Tensor) -> None:
        """Makes batch item i a copy of item ``indices[i]``, as beam search needs."""
        check_tensor("indices", indices)
        batch = len(self._stored[0]) if self._stored else 0
        if indices.ndim != 1 or indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(
                f"indices is {indices.dtype} {tuple(indices.shape)}; pass one axis of integers"
            )
        if indices.is_cpu and not all(0 <= index < batch for index in indices.tolist()):
            raise ValueError(f"indices {indices.tolist()} must be below the batch size {batch}")
        with torch.inference_mode(False):
            self._stored = [x.index_select(0, indices.to(x.device)) for x in self._stored]

    def _quantized(self) -> tuple[Quantized, Quantized]:
        if not self._stored:
            raise ValueError("the cache is empty; append keys and values first")
        key, key_descale, value, value_descale = (x[:, :, : self._length] for x in self._stored)
        return Quantized(key, key_descale, block=1), Quantized(value, value_descale, block=1)

    def _grow(self, like: list[torch.Tensor], capacity: int) -> None:
        # A tensor made in inference mode could not be appended to outside it.
        with torch.inference_mode(False):
            grown = [x.new_empty(*x.shape[:2], capacity, *x.shape[3:]) for x in like]
        for new, old in zip(grown, self._stored, strict=False):
            new[:, :, : self._length] = old[:, :, : self._length]
        self._stored = grown

    def _check_fit(self, key: torch.Tensor, value: torch.Tensor) -> None:
        for name, x in (("key", key), ("value", value)):
            check_tensor(name, x)
            if x.dtype not in FLOAT_DTYPES:
                raise TypeError(f"{name} is {x.dtype}; pass a float tensor")
            if x.ndim != 4 or x.shape[3] == 0:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; pass [batch, heads, tokens, channels]"
                )
            if x.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name} needs gradients, which the cache cannot give; use torch.no_grad()"
                )
        held = self._stored[::2] or [key, value]
        for name, x, like in zip(("key", "value"), (key, value), held, strict=True):
            expected = (*held[0].shape[:2], key.shape[2], like.shape[3])
            if x.shape != expected or x.device != held[0].device:
                raise ValueError(
                    f"{name} is {tuple(x.shape)} on {x.device}; "
                    f"expected {expected} on {held[0].device}"
                )
