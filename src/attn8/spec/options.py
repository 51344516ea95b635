"""How an option of a Problem is declared.

The operator's schema, the test for gradients, snapshots and tuning keys all follow from the
declarations, and whatever computes attention refuses an option until it lists it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)  # torch 2.10 cannot compile a property of a NamedTuple.
class Option:
    name: str
    default: Any
    schema: str | None  # Its type in the operator; None if a call that uses it stays outside.
    hides_keys: bool
    in_sdpa: bool  # Whether SDPA can express it, if need be on changed inputs.

    @property
    def is_tensor(self) -> bool:
        return self.schema == "Tensor?"


def option(
    schema: str | None, default: Any = None, *, hides_keys: bool = False, in_sdpa: bool
) -> Any:
    """A field of a dataclass. At its default, an option changes nothing."""
    return field(default=default, metadata={"option": (schema, hides_keys, in_sdpa)})


def declared_in(cls: Any) -> tuple[Option, ...]:
    return tuple(
        Option(each.name, each.default, *each.metadata["option"])
        for each in fields(cls)
        if "option" in each.metadata
    )


def why_not_honoured(used: Iterable[Option], honoured: frozenset[str]) -> str | None:
    for each in used:
        if each.name not in honoured:
            return f"it has no support for {each.name}"
    return None
