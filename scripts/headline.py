"""Measures the README's table and draws its plot: whole models beside the peers that are installed.

Usage: headline.py [WORD...], for the jobs whose names hold any of the words. Only all of them
write the plot.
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

import torch
import transformers

import attn8
from attn8.hosts.convert import weight_bytes
from attn8.lab.measure.llama_cpp import LlamaCpp
from attn8.lab.measure.media import as_pixels
from attn8.lab.measure.models import load_model, load_tokenizer
from attn8.lab.measure.peers import UnavailableError
from attn8.lab.measure.report import plot
from attn8.lab.measure.runtimes import OnnxRuntimeInt8
from attn8.lab.measure.samples import default_text, load_photograph, sample_inputs
from attn8.lab.quality.workloads import Follower
from attn8.spec.files import write_atomically
from attn8.timing import alternate, speedup, time_call

MINILM, SMOL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-base"
NEW_TOKENS, ROUNDS, SECONDS_PER_TURN = 48, 5, 0.3
PLOT = Path(__file__).parents[1] / "docs/images/speed.png"


def text(name, batch, length, kind=transformers.AutoModel):
    tokens = load_tokenizer(name)(default_text(), return_tensors="pt", verbose=False).input_ids
    tokens = tokens[0, : batch * length].view(batch, length)
    return load_model(kind, name), {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def image(name, batch, size):
    pixels = as_pixels(load_photograph(None, size)).repeat(batch, 1, 1, 1)
    return load_model(transformers.AutoModel, name), {"pixel_values": pixels}


def speech(only_encodes):
    model = load_model(transformers.AutoModelForSpeechSeq2Seq, WHISPER)
    features = {"input_features": sample_inputs(model, WHISPER, None, None)["input_features"]}
    return (
        (model.model.encoder, features) if only_encodes else (model, features | {"language": "en"})
    )


JOBS = {
    "DINOv2-small, 896 px": partial(image, "facebook/dinov2-small", 1, 896),
    "ViT-B, 4 x 224 px": partial(image, "google/vit-base-patch16-224", 4, 224),
    "MPNet, 4 x 384 tokens": partial(text, "sentence-transformers/all-mpnet-base-v2", 4, 384),
    "MiniLM, 16 x 256 tokens": partial(text, MINILM, 16, 256),
    "MiniLM, 12 tokens": partial(text, MINILM, 1, 12),
    "Whisper-base, encoding": partial(speech, True),
    "Whisper-base, transcribing": partial(speech, False),
    "SmolLM2-135M, 2,048 tokens": partial(text, SMOL, 1, 2048),
    "SmolLM2-135M, generating": partial(text, SMOL, 1, 8, transformers.AutoModelForCausalLM),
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


def generate(model, inputs, *processors):
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(
        **inputs, **lengths, do_sample=False, num_beams=1, logits_processor=[*processors]
    )


def qualities(models, inputs, generates):
    """The KL on the float model's tokens, or else the mean cosine of the last layer's."""
    follower, outputs = Follower(), {}
    for name, model in models.items():
        if generates:
            follower.scores.clear()
            generate(model, inputs, follower)
            outputs[name] = torch.cat(follower.scores).float().clamp(min=-1e4).log_softmax(-1)
        else:
            outputs[name] = model(**inputs)[0]
    want = outputs["float32"]
    if generates:
        return {x: f"KL {(want.exp() * (want - y)).sum(-1).mean():.4f}" for x, y in outputs.items()}
    cosines = {x: torch.cosine_similarity(y, want, dim=-1).mean() for x, y in outputs.items()}
    return {name: f"cosine {x:.5f}" for name, x in cosines.items()}


def timed(call):
    repeats = math.ceil(SECONDS_PER_TURN / time_call(call))

    def turn():
        time.sleep(0.05)  # Another runtime's threads stop spinning.
        return time_call(call, repeats=repeats)

    return turn


def measure(title, model, inputs):
    models, generates, arms, sizes = variants(model), model.can_generate(), {}, {}
    try:
        if model.config.model_type == "llama":
            llama = LlamaCpp(load_model(transformers.AutoModelForCausalLM, SMOL))
            lengths = inputs["input_ids"].shape[1], (NEW_TOKENS - 1) * generates
            arms["llama.cpp"], sizes["llama.cpp"] = (
                partial(llama.seconds, *lengths),
                llama.weight_bytes,
            )
        elif not generates:
            models["ONNX Runtime"] = OnnxRuntimeInt8(model, inputs)
    except UnavailableError as error:
        print(f"{title}: no peer, since {error}")
    quality = qualities(models, inputs, generates)
    for name, each in models.items():
        arms[name] = timed(
            partial(generate, each, inputs) if generates else partial(each, **inputs)
        )
        sizes[name] = getattr(each, "weight_bytes", None) or weight_bytes(each)
    seconds = alternate(arms, ROUNDS, operator.call)
    print(f"{title}: {1e3 * median(seconds['float32']):.4g} ms, {sizes['float32'] / 1e6:.0f} MB")
    ratios = {x: speedup(seconds["float32"], y) for x, y in seconds.items() if x != "float32"}
    for name, ratio in ratios.items():
        share = sizes[name] / sizes["float32"]
        print(f"  {name}: {ratio:.2f}x, weights {share:.2f}, {quality.get(name, '')}", flush=True)
    return ratios


def draw(results, axes):
    series = {
        "attn8.apply": (["apply"], "#9ecae1"),
        "with linear=True": (["linear=True"], "#2171b5"),
        "ONNX Runtime int8 or llama.cpp Q8_0": (["ONNX Runtime", "llama.cpp"], "#fd8d3c"),
    }
    for index, (label, (names, colour)) in enumerate(series.items()):
        rows = {i: x[y] for i, x in enumerate(results.values()) for y in names if y in x}
        places = [i + 0.27 * (index - 1) for i in rows]
        bars = axes.barh(places, list(rows.values()), 0.27, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xlabel="speed-up over PyTorch in float32")
    axes.legend(loc="upper right", fontsize=8)


if __name__ == "__main__":
    words = sys.argv[1:]
    logging.disable(logging.WARNING)  # ONNX Runtime's quantizer has much to say.
    with torch.no_grad():
        chosen = [x for x in JOBS if any(word in x for word in words or [""])]
        results = {title: measure(title, *JOBS[title]()) for title in chosen}
    if not words:
        write_atomically(PLOT, plot("", partial(draw, results), 5).png)
