"""Tries every route into every transformers model type, and writes the table of the docs.

python -m architectures.sweep TABLE [KIND...]
"""

import multiprocessing
import os
import re
import resource
import signal
import sys
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers

from architectures import blocks, caches, routes, tiny
from attn8.spec.files import write_atomically

_MOST_BYTES = 8 << 30  # Some default configs ask for far more than the machine has.
_SECONDS_TO_FIND, _MOST_SECONDS = 30, 900
_CACHE, _BLOCKS = "cache", "blocks"
_CAUSES = {
    "written out": "writes its attention out|written-out",
    "no attention met": "met no attention",
    "own function": "own attention function",
    "unknown keyword": "does not know",
    "weights returned": "weights",
}
_INTRODUCTION = """\
# Architectures

`make architectures` writes this page. It builds each text, vision and audio model type of
transformers {version} from a tiny config with random weights, and calls it plainly, with padding
on either side, with `logits_to_keep` and through `generate`. Every call that attn8 can take goes
to the int16 kernel, and each output must be within {bound:.0%} of the model's own. The few
random models that magnify rounding beyond that must meet it with float attention in the kernel's
place.

The routes are `apply` on `sdpa`, `apply` on `eager`, and `attn_implementation="attn8"`. A route
that the model itself lacks is left out. Where a model is not wholly accelerated, a warning gives
any cause but size. Models that take both text and media are mostly tried on text alone.

| Result | Cause | Types | Names (routes, where they differ) |
|---|---|---|---|
"""
_OF_THE_CACHE = """
## The cache

Each type that generates also does so past the end of a page on an `Attn8Cache`, with its config and
without. The pages get 16 bits, and the logits must be within the same bound. "Float copy" means
that the model's own attention code gets the pages decoded, which saves memory but no time.

| Pages are read | Note | Types | Names |
|---|---|---|---|
"""
_OF_BLOCKS = """
## Fused blocks

With `linear=True`, each type generates from a padded batch, or else is called plainly, with its
[blocks fused](models.md#fused-blocks) and without. With every token widened, the two must agree
within the same bound; in 8 bits, they must be closer to each other than to the floats. In the types
that are not listed, no block fuses; `attn8.stats` says why.

| Blocks | Types | Names |
|---|---|---|
"""


def examine(kind):
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(_SECONDS_TO_FIND)
    try:
        found = tiny.find(kind)
    except KeyboardInterrupt:
        found = None
    signal.alarm(0)
    verdicts = {}
    for route in (*routes.ROUTES, _CACHE, _BLOCKS) if found else ():
        try:
            own = {_CACHE: caches.verdict, _BLOCKS: blocks.verdict}.get(route)
            verdicts[route] = own(kind, found) if own else routes.verdict(kind, found, route)
        except Exception:
            verdicts[route] = "WRONG", [traceback.format_exc(limit=-3)]
    return {route: verdict for route, verdict in verdicts.items() if verdict}


def _cause(reasons):
    causes = {next((x for x in _CAUSES if re.search(_CAUSES[x], why)), why) for why in reasons}
    return ", ".join(sorted(causes))


def page(results):
    rows, cache_rows = defaultdict(list), defaultdict(list)
    fusing = {"fused": [], "partly": []}
    for kind, verdicts in sorted(results.items()):
        fusing.get(verdicts.pop(_BLOCKS, [None])[0], []).append(kind)
        by_outcome = defaultdict(list)
        if _CACHE in verdicts:
            cache_rows[verdicts.pop(_CACHE)].append(kind)
        for route, (verdict, reasons) in verdicts.items():
            unspoken = "too few queries" if verdict == "exact" else ""  # Only size gets no warning.
            by_outcome[verdict, _cause(reasons) or unspoken].append(route)
        for outcome, own in by_outcome.items():
            rows[outcome].append(kind if len(by_outcome) == 1 else f"{kind} ({', '.join(own)})")
        if not verdicts:
            rows["not tried", "no tiny model ran"].append(kind)
    order = ["accelerated", "partly", "exact", "refused", "not tried"]
    introduction = _INTRODUCTION.format(version=transformers.__version__, bound=routes.BOUND)
    by_route = _table(sorted(rows.items(), key=lambda x: (order.index(x[0][0]), x)))
    by_cache = _table(sorted(cache_rows.items(), key=lambda x: -len(x[1])))
    by_fusing = "".join(f"| {x} | {len(y)} | {', '.join(y)} |\n" for x, y in fusing.items())
    return introduction + by_route + _OF_THE_CACHE + by_cache + _OF_BLOCKS + by_fusing


def _table(rows):
    return "".join(
        f"| {x} | {why} | {len(names)} | {', '.join(names)} |\n" for (x, why), names in rows
    )


def main(table, *kinds):
    os.environ["HF_HUB_OFFLINE"] = "1"
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    results = {}
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        pending = {kind: pool.apply_async(examine, [kind]) for kind in kinds or tiny.kinds()}
        for kind, result in pending.items():
            results[kind] = result.get(_MOST_SECONDS)  # A worker that died never answers.
            print(kind, results[kind], flush=True)
    wrong = [kind for kind, x in results.items() if any(y[0] == "WRONG" for y in x.values())]
    if wrong:
        sys.exit(f"wrong: {' '.join(wrong)}")
    if not kinds:
        write_atomically(Path(table), page(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
