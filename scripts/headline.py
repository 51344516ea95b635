"""Measures the README's table and draws its plot: whole models beside other runtimes.

Usage: headline.py [WORD...], for the jobs whose names hold any of the words. Only all of them
write the plot. `pip install '.[peers]'` and docs/benchmarks.md give the peers.
"""

import copy
import logging
import math
import operator
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

import attn8
from attn8.hosts.convert import weight_bytes
from attn8.lab.measure import arms
from attn8.lab.measure.media import as_pixels
from attn8.lab.measure.model_runtimes import in_runtime
from attn8.lab.measure.models import load_model, load_tokenizer
from attn8.lab.measure.peers import UnavailableError
from attn8.lab.measure.reference import Reference, generate
from attn8.lab.measure.report import plot
from attn8.lab.measure.samples import default_text, load_photograph, sample_inputs
from attn8.spec.files import write_atomically
from attn8.timing import alternate, speedup, time_call

MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-base"
NEW_TOKENS, ROUNDS, SECONDS_PER_TURN = 48, 7, 0.3
PLOT = Path(__file__).parents[1] / "docs/images/speed.png"


PEERS = {
    arms.ONNX_INT8: ("ONNX Runtime", "#fdd0a2"),
    arms.OPENVINO_INT8: ("OpenVINO", "#fd8d3c"),
    arms.LLAMA_CPP: ("llama.cpp", "#a63603"),
    arms.CTRANSLATE2: ("CTranslate2", "#74c476"),
}
OF_ENCODERS = (arms.ONNX_INT8, arms.OPENVINO_INT8)


class Job(NamedTuple):
    name: str
    model: Any
    inputs: dict
    peers: tuple = OF_ENCODERS
    beams: int = 0  # Zero for one forward pass.


def text(name, batch, length, *rest, kind=transformers.AutoModel):
    tokens = load_tokenizer(name)(default_text(), return_tensors="pt", verbose=False).input_ids
    tokens = tokens[0, : batch * length].view(batch, length)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return Job(name, load_model(kind, name), inputs, *rest)


def image(name, batch, size):
    pixels = as_pixels(load_photograph(None, size)).repeat(batch, 1, 1, 1)
    return Job(name, load_model(transformers.AutoModel, name), {"pixel_values": pixels})


def speech(beams):
    model = load_model(transformers.AutoModelForSpeechSeq2Seq, WHISPER)
    features = {"input_features": sample_inputs(model, WHISPER, None, None)["input_features"]}
    if not beams:
        return Job(WHISPER, model.model.encoder, features, (*OF_ENCODERS, arms.CTRANSLATE2))
    return Job(WHISPER, model, features | {"language": "en"}, (arms.CTRANSLATE2,), beams)


JOBS = {
    "DINOv2-small, 896 px": partial(image, "facebook/dinov2-small", 1, 896),
    "ViT-B, 4 x 224 px": partial(image, "google/vit-base-patch16-224", 4, 224),
    "MPNet, 4 x 384 tokens": partial(text, "sentence-transformers/all-mpnet-base-v2", 4, 384),
    "MiniLM, 16 x 256 tokens": partial(text, MINILM, 16, 256),
    "MiniLM, 12 tokens": partial(text, MINILM, 1, 12),
    "Whisper-base, encoding": partial(speech, 0),
    "Whisper-base, greedy": partial(speech, 1),
    "Whisper-base, five beams": partial(speech, 5),
    "SmolLM2-135M, 2,048 tokens": partial(text, SMOL, 1, 2048, (arms.LLAMA_CPP,)),
    "SmolLM2-135M, generating": partial(
        text, SMOL, 1, 8, (arms.LLAMA_CPP,), 1, kind=transformers.AutoModelForCausalLM
    ),
}


def variants(model):
    found = {
        "float32": model,
        "apply": attn8.apply(copy.deepcopy(model)),
        "linear=True": attn8.apply(copy.deepcopy(model), linear=True),
        "convert": attn8.convert(copy.deepcopy(model)),
    }
    if model.config.model_type == "llama" and model.can_generate():  # As its checkpoint loads.
        found["bfloat16"] = copy.deepcopy(model).bfloat16()
    return found


def timed(call):
    repeats = math.ceil(SECONDS_PER_TURN / time_call(call))

    def turn():
        time.sleep(0.05)  # Another runtime's threads stop spinning.
        return time_call(call, repeats=repeats)

    return turn


def measure(title, job):
    models, count = variants(job.model), NEW_TOKENS * bool(job.beams)
    reference = Reference(job.model, job.inputs, count)
    for arm in job.peers:
        try:
            models[PEERS[arm][0]] = in_runtime(arm, job.name, job.model, job.inputs, reference)
        except UnavailableError as error:
            print(f"{title}: no {PEERS[arm][0]}, since {error}")
    calls = {
        name: partial(generate, x, job.inputs, count, job.beams)
        if count
        else partial(x, **job.inputs)
        for name, x in models.items()
    }
    closeness = {name: reference.closeness(x) for name, x in models.items()}
    seconds = alternate({name: timed(x) for name, x in calls.items()}, ROUNDS, operator.call)
    sizes = {x: getattr(y, "weight_bytes", None) or weight_bytes(y) for x, y in models.items()}
    print(f"{title}: {1e3 * median(seconds['float32']):.4g} ms, {sizes['float32'] / 1e6:.0f} MB")
    ratios = {x: speedup(seconds["float32"], y) for x, y in seconds.items() if x != "float32"}
    for name, ratio in ratios.items():
        ((figure, value),), share = closeness[name].items(), sizes[name] / sizes["float32"]
        print(f"  {name}: {ratio:.2f}x, weights {share:.2f}, {figure} {value:.5f}", flush=True)
    return {name: (ratio, *closeness[name].items()) for name, ratio in ratios.items()}


def draw(results, axes):
    series = {"linear=True": "#2171b5"} | dict(PEERS.values())
    place, ticks, shown = 0, [], set()
    for own in results.values():
        names = [name for name in series if name in own]
        ticks.append(place + (len(names) - 1) / 2)
        for name in names:
            ratio, (figure, value) = own[name]
            label = None if name in shown else name.replace("linear", "attn8, linear")
            bar = axes.barh(place, ratio, 1, color=series[name], label=label)
            axes.bar_label(bar, [f"{ratio:.1f}x, {figure} {value:.4f}"], padding=2, fontsize=7)
            place, shown = place + 1, shown | {name}
        place += 0.8
    axes.set_yticks(ticks, list(results))
    axes.invert_yaxis()
    axes.margins(x=0.3, y=0.01)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set(xlabel="speed-up over PyTorch in float32")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, fontsize=8, frameon=False)


if __name__ == "__main__":
    words = sys.argv[1:]
    logging.disable(logging.WARNING)  # ONNX Runtime's quantizer has much to say.
    with torch.no_grad():
        chosen = [x for x in JOBS if any(word in x for word in words or [""])]
        results = {title: measure(title, JOBS[title]()) for title in chosen}
    if not words:
        write_atomically(PLOT, plot("", partial(draw, results), 6).png)
