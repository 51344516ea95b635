"""Tells when the calls that other threads were in have returned.

torch clears the mark on a weight's memory when a write begins. So a write that is under way while
the memory is marked and read goes unnoticed, unless it is read again afterwards.
"""

import sys
import threading
import types
import weakref
from typing import Any

# By a thread, and the code and instruction at which it stood. A frame would keep its locals alive.
_Place = tuple[int, types.CodeType, int]
unfinished: dict[_Place, "weakref.WeakSet[Any]"] = {}


def watch(subject: Any) -> None:
    """`finished` gives the subject back once any other thread has left its present call."""
    for place in _places():
        unfinished.setdefault(place, weakref.WeakSet()).add(subject)


def have_any_finished() -> bool:
    return not _places().issuperset([*unfinished])


def finished() -> list[Any]:
    return [subject for place in unfinished.keys() - _places() for subject in unfinished.pop(place)]


def _places() -> set[_Place]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return {(thread, x.f_code, x.f_lasti) for thread, x in frames.items() if not _is_idle(x)}


def _is_idle(frame: types.FrameType) -> bool:
    """Python's own library writes no weights, but a `run` of its threads calls anything."""
    home = str(frame.f_globals.get("__name__")).partition(".")[0]
    return home in sys.stdlib_module_names and frame.f_code.co_name != "run"
