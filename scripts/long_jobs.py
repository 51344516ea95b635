"""Measures the jobs of docs/performance.md that attention dominates.

Usage: long_jobs.py [sam2] [tabicl] [tabpfn]
The arms alternate, frame by frame or prediction by prediction.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import attn8
from attn8.checkpoints.hub import quieten_transformers
from attn8.timing import alternate, speedup

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tests")]

import sam2_video

import tabular

# SAM 2's memory is full, at 28,000 keys, from this frame on.
FILLING, TIMED = 7, 5
ROWS, TEST_ROWS = 20_000, 1000
# Changes to each library's default size. All of TabPFN's 24 like blocks would take an hour.
SIZES = {"tabicl": {}, "tabpfn": {"nlayers": 6}}


def report(job, seconds, notes):
    plain = seconds.pop("float")
    for name, own in seconds.items():
        ratio = speedup(plain, own)
        print(f"{job}, {name}: {ratio:.2f}x over {min(plain):.1f} s; {notes[name]}", flush=True)


def sam2():
    video = sam2_video.panning_video(FILLING + TIMED)
    options = {"apply": {}, "linear and tolerance": {"linear": True, "tolerance": 0.03}}
    models = {"float": sam2_video.load()}
    models |= {name: attn8.apply(sam2_video.load(), **x) for name, x in options.items()}
    masks = {name: [] for name in models}

    def advance(name, frames):
        masks[name].append(next(frames))

    arms = {name: partial(advance, name, sam2_video.track(x, video)) for name, x in models.items()}
    alternate(arms, FILLING)
    seconds, notes = alternate(arms, TIMED), {}
    for name in options:
        pairs = zip(masks["float"], masks[name], strict=True)
        notes[name] = f"least IoU {min((a & b).sum() / (a | b).sum() for a, b in pairs):.4f}"
    report("SAM 2", seconds, notes)


def estimator(library):
    """With random weights."""
    test, options = tabular.table(TEST_ROWS, seed=1)[0], {"apply": {}, "linear": {"linear": True}}
    with tempfile.TemporaryDirectory() as folder:
        build = partial(tabular.BUILDERS[library], Path(folder), SIZES[library])
        fitted = {"float": build()} | {
            name: attn8.apply(build(), **x) for name, x in options.items()
        }
        arms = {
            name: partial(x.fit(*tabular.table(ROWS)).predict_proba, test)
            for name, x in fitted.items()
        }
    seconds = alternate(arms, 2)
    report(library, seconds, {name: attn8.stats(fitted[name]) for name in options})


if __name__ == "__main__":
    quieten_transformers()
    torch.manual_seed(0)
    parts = {"sam2": sam2} | {name: partial(estimator, name) for name in ("tabicl", "tabpfn")}
    with torch.no_grad():
        for name in sys.argv[1:] or parts:
            parts[name]()
