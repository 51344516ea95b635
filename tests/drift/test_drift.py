import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image

from attn8.drift.compare import drifts
from attn8.drift.outputs import snapshot

ONES = torch.ones(32)
SCORES = torch.tensor([9.0, 8.0, 7.999, 5.0, 4.0])
SWAPPED = torch.tensor([9.0, 7.999, 8.0, 5.0, 4.0])


@dataclass
class Output:
    scores: object
    cache: object = None


def between(got, want):
    return drifts(snapshot(got), snapshot(want))


def worst(got, want):
    return max(between(got, want).values())


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        ((3.0, np.array([4.4])), (3.0, np.array([4.0])), 0.1),
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        (Output(torch.tensor([1.1]), object()), Output(torch.ones(1), object()), 0.1),
        (torch.tensor([2.2, -math.inf, -3e38]), torch.tensor([2.0, -math.inf, -3e38]), 0.1),
        (Image.new("L", (2, 2), 110), Image.new("L", (2, 2), 100), 0.1),
        ("a b d", "a b c d", 0.25),
        (["yes", "no"], ["yes", "yes"], 0.5),
        (torch.tensor([9000, 1]), torch.tensor([9001, 1]), 0.5),
        ([1, 2, 3], [1, 2, 3, 4], 0.25),
        ([0, 1, 2, 4], [0, 1, 2, 3], 0.25),
        ([1, 0], [0, 1], 1),
        (True, False, 1),
        (torch.tensor([math.nan]), torch.ones(1), math.inf),
        (torch.ones(2), torch.ones(3), math.inf),
        ([1.0], [1.0, 2.0], math.inf),
        ({"a": 1.0}, {"b": 1.0}, math.inf),
        (torch.zeros(2), torch.zeros(2), 0),
    ],
)
def test_one_output(got, want, expected):
    assert worst(got, want) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("nest", "path"),
    [
        (lambda x: {"large": 1e3 * ONES, "small": x}, "small"),
        (lambda x: (1e3 * ONES, x), "[1]"),
        (lambda x: {"states": [1e3 * ONES, x]}, "states[1]"),
        (lambda x: [{"large": 1e3, "small": float(x[0])}] * 2, "[*].small"),
    ],
)
def test_a_large_output_does_not_hide_a_small_one(nest, path):
    found = between(nest(1.1 * ONES), nest(ONES))
    assert {name: x for name, x in found.items() if x} == {path: pytest.approx(0.1)}


def test_one_score_near_zero_is_judged_with_the_others():
    got, want = ([{"score": 5.0}, {"score": x}, {"score": 5.0}] for x in (0.02, 0.01))
    assert worst(got, want) < 0.01


def ranked(scores, ids=range(5)):
    return sorted(zip(ids, scores.tolist(), strict=True), key=lambda hit: -hit[1])


def as_columns(hits):
    return torch.tensor([x for _, x in hits]), torch.tensor([x for x, _ in hits])


FORMS = {
    "pairs": list,
    "records": lambda hits: [{"id": i, "text": f"text {i}", "score": x} for i, x in hits],
    "with ranks": lambda hits: [{"rank": n, "id": i, "score": x} for n, (i, x) in enumerate(hits)],
    "distances": lambda hits: [(str(i), 20 - x) for i, x in hits],
    "columns": as_columns,
    "queries": lambda hits: tuple(x.repeat(3, 1).numpy() for x in as_columns(hits)),
    "labels": lambda hits: {
        "labels": [f"{i} {i}" for i, _ in hits],
        "scores": [x for _, x in hits],
    },
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_tied_hits_may_swap_but_none_may_be_lost(form):
    want = form(ranked(SCORES))
    assert 0 < worst(form(ranked(SWAPPED)), want) < 1e-3
    assert worst(form(ranked(SCORES, [0, 1, 77, 3, 4])), want) == pytest.approx(0.2)
    assert worst(form(ranked(SCORES.flip(0))), want) > 0.25


def test_timed_segments_count_by_their_words():
    got, want = (
        [{"start": 0.0, "text": "a b c"}, {"start": 2.0, "text": x}] for x in ("d e", "d f")
    )
    assert worst(got, want) == 0.2


def test_topk():
    assert worst(SWAPPED.topk(4), SCORES.topk(4)) < 1e-3


def test_without_scores_a_hit_counts_by_how_far_it_moved():
    want = list(range(10))
    assert worst([1, 0, *want[2:]], want) == pytest.approx(0.02)
    assert worst([*want[:9], 99], want) == pytest.approx(0.1)


def detection(label="cat", score=0.9, left=3):
    box = {"xmin": left, "ymin": 2, "xmax": left + 20, "ymax": 30}
    return {"score": score, "label": label, "box": box}


@pytest.mark.parametrize(
    ("got", "low", "high"),
    [
        ([detection(left=4), detection(left=200, score=0.8)], 0, 0),
        ([detection(left=200, score=0.851), detection(score=0.849)], 0.05, 0.07),
        ([detection("dog"), detection(left=200, score=0.8)], 0.5, 0.5),
        ([detection()], 0.5, 0.5),
        ([], 1, 1),
        ([detection(left=90), detection(left=200, score=0.8)], 0.3, 0.5),
    ],
    ids=["a pixel", "swapped", "another label", "one lost", "all lost", "far off"],
)
def test_detections(got, low, high):
    assert low <= worst(got, [detection(), detection(left=200, score=0.8)]) <= high


def test_boxes_as_arrays():
    boxes = torch.tensor([[3, 2, 40, 50], [100, 90, 140, 130]])
    assert worst(boxes + 1, boxes) == worst({"boxes": boxes - 1}, {"boxes": boxes}) == 0
    want = {"scores": SCORES[:2], "labels": torch.tensor([1, 2]), "boxes": boxes.float()}
    assert worst({name: x[:1] for name, x in want.items()}, want) == 0.5
