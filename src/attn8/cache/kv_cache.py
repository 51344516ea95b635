"""attn8.KVCache."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attn8.cache.reading import Reading
from attn8.cache.state import state_of, store_from
from attn8.cache.store import Contents, Store
from attn8.cache.widths import Widths
from attn8.spec.checks import FLOAT_DTYPES, check_tensor, is_integer
from attn8.spec.recipe import KEY_NOISE
from attn8.stored.formats import upgraded
from attn8.torch_private import may_break_graph, outside_graphs, run_while_tracing

_ALWAYS_GIVEN = ("attn_mask", "is_causal", "causal_align", "enable_gqa", "out_dtype")


def check_bits(bits: Any) -> None:
    if not is_integer(bits) or bits not in KEY_NOISE:
        raise ValueError(f"bits={bits!r}; use {' or '.join(map(str, KEY_NOISE))}")


@outside_graphs
def _call_outside(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """How a page is coded depends on its numbers, which a graph cannot branch on."""
    return function(*args, **kwargs)


@run_while_tracing
def _warn_of_whole_graph() -> None:
    warnings.warn(
        "with fullgraph=True a KVCache holds new tokens as floats until an append outside the "
        "graph, and cannot check its pages against the queries; compile without it",
        stacklevel=2,
    )


class KVCache:
    """Keys and values in pages of 8 or 4 bits, [batch, heads, tokens, channels].

    Keys that those bits cannot resolve get more. A copy is cheap, and independent.
    """

    def __init__(self, bits: int = 8) -> None:
        check_bits(bits)
        self._store = Store(Widths(int(bits), int(bits)))

    def __len__(self) -> int:
        contents = self._store.contents
        return 0 if contents is None else contents.length

    def __copy__(self) -> "KVCache":
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), _store=copy.copy(self._store))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(self._others(vars(self)), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self._store) | {"others": self._others(vars(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgraded("cache", state)
        vars(self).update(state.get("others", {}), _store=store_from(state))

    @staticmethod
    def _others(attributes: dict[str, Any]) -> dict[str, Any]:
        """Those that a user or a subclass has added."""
        return {x: y for x, y in attributes.items() if x != "_store"}

    @property
    def nbytes(self) -> int:
        """The memory held. A page that several batch items share counts once."""
        return self._store.nbytes

    @property
    def _batch(self) -> int:
        return 0 if self._store.contents is None else len(self._store.contents.open_keys)

    def append(self, key: torch.Tensor, value: torch.Tensor) -> None:
        if not is_dynamo_compiling():
            self._append(key, value)
        elif may_break_graph():
            _call_outside(self._append, key, value)
        else:
            _warn_of_whole_graph()
            self._check_fit(key, value)
            self._store.append_as_floats(key, value)

    def _append(self, key: torch.Tensor, value: torch.Tensor) -> Contents:
        if not self._plainly_fits(key, value):
            self._check_fit(key, value)
            key, value = (x.detach().resolve_neg() for x in (key, value))
        return self._store.append(key, value)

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
        options |= {"attn_mask": attn_mask, "is_causal": is_causal, "causal_align": causal_align}
        options |= {"enable_gqa": enable_gqa, "out_dtype": out_dtype}
        if is_dynamo_compiling():
            if may_break_graph():
                return _call_outside(self._attend, query, options)
            _warn_of_whole_graph()
        return self._attend(query, options)

    def _attend(self, query: torch.Tensor, options: dict[str, Any]) -> Any:
        if (contents := self._store.contents) is None:
            raise ValueError("the cache is empty; append keys and values first")
        check_tensor("query", query)
        if query.dtype not in FLOAT_DTYPES:
            raise TypeError(f"query is {query.dtype}; pass a float tensor")
        if query.ndim != 4 or query.shape[3] != contents.keys.layout.width:
            raise ValueError(
                f"query has shape {tuple(query.shape)}; "
                f"expected [batch, heads, queries, {contents.keys.layout.width}]"
            )
        if options.get("rope") is not None:
            raise ValueError(
                "the cache takes no rope; rotate keys before append, and queries before attend"
            )
        if options.get("tolerance") is not None:
            raise ValueError("the cache takes no tolerance: its bits, not the call, set its error")
        reading = Reading(self._store, contents)
        backend, scale = options.pop("backend", None), options.pop("scale", None)
        mask, is_causal, causal_align, grouped, out_dtype = (options[x] for x in _ALWAYS_GIVEN)
        sees_all = query.shape[2] == 1 and is_causal is True and causal_align == "bottom_right"
        if sees_all and out_dtype is backend is None and len(options) == len(_ALWAYS_GIVEN):
            out = reading.step(query, mask, scale, grouped, None)
            if out is not None:
                return out
        options |= {"scale": scale, "out_dtype": out_dtype or query.dtype}
        return reading.attend(query, options, backend)

    def crop(self, length: int) -> None:
        """Keeps the first ``length`` tokens."""
        if not is_integer(length) or not 0 <= length <= len(self):
            raise ValueError(f"cannot crop {len(self)} tokens to {length!r}")
        if is_dynamo_compiling() and may_break_graph():
            _call_outside(self._store.crop, int(length))
        else:
            self._store.crop(int(length))

    def reorder(self, indices: torch.Tensor) -> None:
        """Makes batch item i a copy of item ``indices[i]``, as beam search needs."""
        check_tensor("indices", indices)
        batch = self._batch
        if indices.ndim != 1 or indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(
                f"indices is {indices.dtype} {tuple(indices.shape)}; pass one axis of integers"
            )
        order = indices.tolist()
        if not all(0 <= index < batch for index in order):
            raise ValueError(f"indices {order} must be below the batch size {batch}")
        self._store.reorder(order)

    def _plainly_fits(self, key: torch.Tensor, value: torch.Tensor) -> bool:
        """A quick look, for the steps of decoding."""
        contents = self._store.contents
        if contents is None or not type(key) is type(value) is torch.Tensor:
            return False
        held = contents.open_keys
        shape, held_shape = key.shape, held.shape
        return (
            key.dtype is value.dtype is held.dtype
            and not (key.requires_grad or value.requires_grad)
            and key.layout is value.layout is torch.strided
            and (key.is_cpu and value.is_cpu and held.is_cpu)
            and len(shape) == 4
            and shape == value.shape
            and shape[3] == held_shape[3] == contents.values.layout.width
            and (shape[0], shape[1]) == (held_shape[0], held_shape[1])
        )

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
        held = (key, value) if self._store.contents is None else self._store.contents[2:4]
        for name, x, like in zip(("key", "value"), (key, value), held, strict=True):
            expected = (*held[0].shape[:2], key.shape[2], like.shape[3])
            if x.shape != expected or x.device != held[0].device:
                raise ValueError(
                    f"{name} is {tuple(x.shape)} on {x.device}; "
                    f"expected {expected} on {held[0].device}"
                )
