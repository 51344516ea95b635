"""The order of the passes, and the two programs that a graph gives."""

from typing import NamedTuple

from attn8.blocks.errors import UnfusableError
from attn8.blocks.graph import Graph
from attn8.blocks.passes.attention import match_attention
from attn8.blocks.passes.inline import lowered_inline
from attn8.blocks.passes.lower import Lowering
from attn8.blocks.passes.order import reordered
from attn8.blocks.passes.simplify import decomposed, without_dead_nodes
from attn8.blocks.passes.stages import in_stages
from attn8.blocks.program import Stage
from attn8.blocks.run import Runner


class Compiled(NamedTuple):
    staged: Runner | None  # With attention and the cache in Python, for any call. A stack has none.
    whole: Runner | None  # As one native call, if attention is small or goes to the CPU's kernel.

    @property
    def stages(self) -> list[Stage]:
        """Enough to name all its weights."""
        return next(filter(None, self)).program.stages


def compiled(graph: Graph, hidden: int) -> Compiled:
    """`hidden` is the place of the hidden states among the operands."""
    operands = sum(node.op in ("input", "cache", "bound") for node in graph.nodes)
    graph = decomposed(without_dead_nodes(match_attention(graph)))
    if not any(node.op == "linear" for node in graph.nodes):
        raise UnfusableError("its linear layers stay float")
    staged = Runner(in_stages(reordered(Lowering(graph, operands).run())), hidden)
    inline = lowered_inline(graph, operands)
    return Compiled(staged, inline and Runner(in_stages(inline), hidden))
