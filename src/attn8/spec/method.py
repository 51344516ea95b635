"""How attention is to be computed."""

from typing import NamedTuple


class Method(NamedTuple):
    precision: str = "auto"
    backend: str | None = None
    tolerance: float | None = None
