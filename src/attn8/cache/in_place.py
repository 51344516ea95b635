"""Which calls read a cache's pages where they lie, and with which backend."""

from functools import partial

from attn8.backends.candidates import CANDIDATES, load_backend
from attn8.backends.triton.backend import why_unavailable
from attn8.cache.store import Contents
from attn8.spec.options import why_not_honoured
from attn8.spec.problem import Problem

_PRECISIONS = ("auto", "int8", "int16")
_HONOURED = frozenset({"mask", "left", "right", "bottom_right", "softcap", "sinks", "return_lse"})


def are_few(queries: int, group: int, keys: int) -> bool:
    """With more, it is faster to decode the pages once for the flash kernel."""
    return 0 < queries * group <= 256 and queries <= max(16, keys // 4)


def reader_for(problem: Problem, contents: Contents, requested: str | None) -> str | None:
    name = requested or CANDIDATES.get(problem.device.type, (None,))[0]
    # The CPU rounds nothing, and so adds no error to that of the pages.
    honoured = _HONOURED | {"tolerance"} if name == "cpu" else _HONOURED
    if not (
        name in ("cpu", "triton")
        and problem.precision in _PRECISIONS
        and are_few(problem.queries, problem.group, problem.keys)
        and problem.key.data.shape[:2] == contents.open_keys.shape[:2]
        and not problem.empty
        and why_not_honoured(problem.options, honoured) is None
    ):
        return None
    backend = load_backend(name)
    unavailable = backend.unavailable if name == "cpu" else partial(why_unavailable, "cache")
    if unavailable(problem.device) or backend.unsupported(problem):
        return None
    return name if name == "cpu" or contents.keys.count > 0 else None
