"""When torch's own attention is faster than quantizing."""

from attn8.spec.problem import Problem

FEW_QUERIES = "too few queries to repay quantizing"


def why_unprofitable(problem: Problem, isa: str) -> str | None:
    if isa == "scalar":
        return "this CPU has no tuned kernel"
    if problem.queries < 32:
        return FEW_QUERIES
    return None
