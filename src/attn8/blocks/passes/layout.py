"""Gives each slot of a stage its place in scratch memory, which later slots use again."""

from attn8.blocks.steps import Operand, Slot, Step

# What several runs of steps share lies in each token's row. The rest lies in one row of the thread.
_OF_TOKEN, _OF_THREAD = 0, 1
_ALIGN = 16

_Key = tuple[Slot, int | None]  # With the number of the one run that uses it, if so.


class Layout:
    def __init__(self, runs: list[list[Step]]) -> None:
        spans, sizes = _spans(runs), [0, 0]
        self._places: dict[_Key, tuple[int, int]] = {}
        for key, (start, _) in spans.items():
            area, offset, size = _OF_TOKEN if key[1] is None else _OF_THREAD, 0, _size(key)
            alive = (x for x in self._places.items() if x[1][0] == area and spans[x[0]][1] >= start)
            for at, other in sorted((place[1], _size(x)) for x, place in alive):
                if offset + size > at:
                    offset = max(offset, at + other)
            self._places[key] = area, offset
            sizes[area] = max(sizes[area], offset + size)
        self.sizes = sizes[0], sizes[1]

    def place(self, x: Operand | None, run: int) -> tuple[int, int, int, int]:
        if x is None:
            return _OF_THREAD, 0, 0, 0
        area, offset = self._places.get((x.slot, run)) or self._places[x.slot, None]
        return area, offset + x.offset, x.group_stride, x.stride


def _size(key: _Key) -> int:
    return -(-key[0].width // _ALIGN) * _ALIGN


def _spans(runs: list[list[Step]]) -> dict[_Key, list[int]]:
    """The first and last step that need each slot, in the order of the first."""
    first_runs: dict[Slot, int] = {}
    shared = set()
    for number, run in enumerate(runs):
        for step in run:
            for slot in step.slots:
                if first_runs.setdefault(slot, number) != number or step.takes_many_tokens:
                    shared.add(slot)
    spans: dict[_Key, list[int]] = {}
    start = 0
    for number, run in enumerate(runs):
        end = start + len(run) - 1
        for time, step in enumerate(run, start):
            for slot in step.slots:
                is_constant = slot.sequence is None
                key = slot, None if slot in shared and not is_constant else number
                # Constants serve every token, and layers that lie side by side run at once.
                last = end if is_constant or step.takes_many_tokens else time
                spans.setdefault(key, [time, time])[1] = last
        start = end + 1
    return spans
