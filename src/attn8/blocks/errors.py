"""Why a block keeps its own forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

RAISED = "capturing it raised"

_raised: ContextVar[list[str] | None] = ContextVar("attn8 refusals", default=None)


class UnfusableError(Exception):
    """Its text is the reason that `stats` shows."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        if (reasons := _raised.get()) is not None:
            reasons.append(reason)


@contextmanager
def failing_closed() -> Iterator[None]:
    """Any error within becomes a refusal. A refusal counts even if the block's code caught it."""
    reasons: list[str] = []
    token = _raised.set(reasons)
    try:
        try:
            yield
        except Exception as error:
            reasons.append(f"{RAISED} {type(error).__name__}")
        if reasons:
            raise UnfusableError(reasons[0])  # An outer capture may catch this one, and go on.
    finally:
        _raised.reset(token)
