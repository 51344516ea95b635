"""attn8 eval layers: each attention layer's error under each precision."""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from attn8.backends.cpu.backend import CpuBackend
from attn8.hosts.calibrate import calibrate, measure_layers
from attn8.lab.measure.arms import own_options
from attn8.lab.measure.models import load_model
from attn8.lab.measure.results import Result, open_result, save_result
from attn8.lab.measure.samples import sample_inputs
from attn8.lab.quality.reports import BLOCKS
from attn8.lab.quality.runner import Settings, sources_of
from attn8.plans.measure import is_too_short
from attn8.plans.plan import Plan
from attn8.spec.problem import Problem
from attn8.spec.recipe import LEAST_ERRORS

_MOST_HEADS = 16


def evaluate_layers(
    settings: Settings, file: Path | None, length: int | None, path: Path | None, fresh: bool,
    plan_path: Path | None, budget: float | None, tolerance: float | None,
) -> Result:  # fmt: skip
    """One pass, so there is nothing to resume. The kernel runs, profitable or not."""
    model = load_model(transformers.AutoModel, settings.model, settings.dtype, settings.device)
    inputs = sample_inputs(model, settings.model, file, length)
    config = asdict(settings) | {"input": file and str(file), "length": length}
    sources = sources_of(settings, [file] if file else [])
    result = open_result("eval layers", config, path, fresh, sources)
    backend = "cpu" if torch.device(settings.device).type == "cpu" else "triton"
    candidates = {arm: own_options(arm) or {} for arm in settings.tests}
    blocks: dict[tuple[str, str], dict[str, Any]] = {}

    short: list[str] = []

    def watch(name: str, problem: Problem) -> None:
        if is_too_short(problem, None):
            short.append(name)
        for arm, options in candidates.items():
            if "tolerance" in options and backend == "cpu":
                blocks[name, arm] = _computed_blocks(problem, options["tolerance"])

    layers = measure_layers(model, lambda: model(**inputs), candidates, backend, watch=watch)
    for name, layer in layers.items():
        arms = {settings.baseline: {"seconds": layer.pop("exact")["seconds"], "metrics": {}}}
        for precision, figures in layer.items():
            metrics = {
                "error_percent": 100 * figures["error"],
                "cosine": figures["cosine"],
                "sqnr_db": -20 * math.log10(max(figures["error"], 1e-10)),
            }
            arms[precision] = {"seconds": figures["seconds"], "metrics": metrics}
            arms[precision] |= blocks.get((name, precision), {})
        result["entries"].append({"item": name, "arms": arms})
    result["complete"], result["notes"] = True, []
    if short:
        result["notes"].append(
            f"These times are of a forced kernel. At this size attn8 would run {len(set(short))} "
            f"of the {len(layers)} layers exactly; attn8 check times the whole job."
        )
    save_result(result, path)
    if plan_path is not None:
        limits = {"tolerance": tolerance} | ({} if budget is None else {"budget": budget})
        plan = calibrate(model, lambda: model(**inputs), **limits)  # type: ignore[arg-type]
        plan.save(plan_path)
        result["notes"].append(_what_was_planned(plan, plan_path))
    return result


def _what_was_planned(plan: Plan, path: Path) -> str:
    counts = Counter("tolerance" if x in plan.tolerances else y for x, y in plan.precisions.items())
    note = f"Saved {path}: {', '.join(f'{count} {x}' for x, count in counts.items())}."
    if set(counts) == {"exact"}:
        note += f" WARNING: it speeds nothing up, since no layer met the budget of {plan.budget:g}."
    return note


def _computed_blocks(problem: Problem, tolerance: float) -> dict[str, Any]:
    """The share of the scores that were computed, and where, for the first heads: bits in hex."""
    picture = torch.ones(*problem.query.data.shape[:2], BLOCKS, BLOCKS, dtype=torch.uint8)
    measured = CpuBackend().run_within(problem, tolerance, list(LEAST_ERRORS), picture)
    if measured is None:
        return {"density": 1.0}
    heads = [np.packbits(head.numpy()).tobytes().hex() for head in picture[0, :_MOST_HEADS]]
    return {"density": measured.density, "blocks": heads}
