"""The pickled form of a cache. It names no class, so that those can change."""

from typing import Any

import torch

from attn8.cache.pages import Page, Shelf
from attn8.cache.store import Contents, Store
from attn8.cache.widths import Widths
from attn8.numerics.page_codes import PAGE, Layout
from attn8.stored.formats import stamped


def state_of(store: Store) -> dict[str, Any]:
    state = stamped("cache", {"widths": dict(vars(store.widths))})
    if store.contents is None:
        return state
    shelves = [
        [[(page.data, page.bits) for page in pages] for pages in shelf.items]
        for shelf in store.contents[:2]
    ]
    return state | {"pages": shelves, "open": store.contents[2:4], "length": store.contents.length}


def store_from(state: dict[str, Any]) -> Store:
    widths = Widths(**state["widths"])
    if "pages" not in state:
        store = Store(widths)
        if "floats" in state:
            store.append(*state["floats"])
        return store
    (keys, values), (open_keys, open_values) = state["pages"], state["open"]
    count = (state["length"] - open_keys.shape[2]) // PAGE
    shelves = _shelf(keys, open_keys, True, count), _shelf(values, open_values, False, count)
    return Store(widths, Contents(*shelves, open_keys, open_values, state["length"]))


def _shelf(items: list[list[Any]], like: torch.Tensor, is_key: bool, count: int) -> Shelf:
    layout = Layout(like.shape[3], is_key)
    shared = {id(data): Page(data, bits, layout) for pages in items for data, bits in pages}
    own = tuple(tuple(shared[id(data)] for data, _ in pages) for pages in items)
    return Shelf(layout, like.shape[1], own, count)
