"""Gives each slot of a stage its place in scratch memory, which later slots use again."""

from attn8.blocks.steps import Operand, Slot, Step

# What several runs of steps share has a row for each token of a tile, or of the whole sequence if
# it is alive during attention. The rest lies in one row of the thread.
_OF_TILE, _OF_THREAD, OF_SEQUENCE = range(3)
_ALIGN = 16

_Key = tuple[Slot, int | None]  # With the number of the one run that uses it, if so.


class Layout:
    def __init__(self, runs: list[list[Step]]) -> None:
        spans, sizes = _spans(runs), [0, 0, 0]
        steps = [step for run in runs for step in run]
        attentions = [time for time, step in enumerate(steps) if step.op == "attend"]
        self._places: dict[_Key, tuple[int, int]] = {}
        for key, (start, end) in spans.items():
            area, offset, size = _OF_TILE if key[1] is None else _OF_THREAD, 0, _size(key)
            area = OF_SEQUENCE if any(start <= time <= end for time in attentions) else area
            alive = {x: at for x, (own, at) in self._places.items() if own == area}
            alive = {x: at for x, at in alive.items() if spans[x][1] >= start}
            # What a step has just read is in the cache, so it is the best place for its result.
            spent = (x for x in alive if spans[x][1] == start and _can_replace(steps[start], x[0]))
            if (replaced := next(spent, None)) is not None:
                self._places[key] = self._places[replaced]
                continue
            for at, other in sorted((at, _size(x)) for x, at in alive.items()):
                if offset + size > at:
                    offset = max(offset, at + other)
            self._places[key] = area, offset
            sizes[area] = max(sizes[area], offset + size)
        self.sizes = tuple(sizes)

    def place(self, x: Operand | None, run: int) -> tuple[int, int, int, int]:
        if x is None:
            return _OF_THREAD, 0, 0, 0
        area, offset = self._places.get((x.slot, run)) or self._places[x.slot, None]
        return area, offset + x.offset, x.group_stride, x.stride


def _can_replace(step: Step, slot: Slot) -> bool:
    """Whether each number of its result takes the place of the one that it is computed from."""
    if step.out is None or step.takes_many_tokens or step.op == "mean" or slot.sequence is None:
        return False
    reads = {x[1:] for x in step.inputs if x.slot is slot}
    return reads == {step.out[1:]} and slot.width == step.out.slot.width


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
