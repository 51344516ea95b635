"""Orders the steps into few stages, between which little is stored.

Only what an attention call needs runs before it. Steps on the same tokens then run together.
"""

from attn8.blocks.calls import ATTENTIONS
from attn8.blocks.graph import items_in
from attn8.blocks.steps import Lowered, PythonCall, Register, Slot, Step, View

_Item = Step | PythonCall


def reordered(lowered: Lowered) -> Lowered:
    needs, done = _needs(lowered.items), dict[_Item, None]()
    ends = [x for x in lowered.items if isinstance(x, PythonCall) and x.function in ATTENTIONS]
    for wanted in [*({x, *_all_needs(x, needs)} for x in ends), {*lowered.items}]:
        left, sequence = [x for x in lowered.items if x in wanted and x not in done], None
        while left:
            ready = [x for x in left if needs[x] <= done.keys()]
            item = min(ready, key=lambda x: _rank(x, sequence, lowered.by_item))
            sequence = item.sequence or sequence if isinstance(item, Step) else None
            done[item] = left.remove(item)  # type: ignore[func-returns-value]
    return lowered._replace(items=[*done])


def _rank(item: _Item, running: Register | None, by_item: Register | None) -> int:
    """A stage goes on for as long as it can. What is cheap comes before the next one starts."""
    if isinstance(item, PythonCall):
        return 1
    return 0 if item.sequence in (None, running) else 2 if item.sequence == by_item else 3


def _needs(items: list[_Item]) -> dict[_Item, set[_Item]]:
    makers: dict[Slot | Register | None, list[_Item]] = {}
    needs, effects = dict[_Item, set[_Item]](), list[_Item]()
    for item in items:
        if isinstance(item, Step):
            slots, registers = [x.slot for x in item.inputs], [item.sequence]
            made: list[Slot] | list[Register] = [item.out.slot] if item.out else []
        else:
            slots = [x.value.slot for x in items_in(View, item.arguments)]
            registers, made = [*items_in(Register, item.arguments)], item.results
        read = [*slots, *registers, *(x.source for x in slots)]
        needs[item] = {maker for x in read for maker in makers.get(x, ())}
        if isinstance(item, PythonCall) and item.has_effects:
            needs[item].update(effects)
            effects.append(item)
        for x in made:
            makers.setdefault(x, []).append(item)
    # The steps that fill one slot must lie in one stage.
    for writers in makers.values():
        needs |= dict.fromkeys(writers, set[_Item]().union(*(needs[x] for x in writers)))
    return needs


def _all_needs(item: _Item, needs: dict[_Item, set[_Item]]) -> set[_Item]:
    found, left = set[_Item](), [item]
    while left:
        left += (new := needs[left.pop()] - found)
        found |= new
    return found
