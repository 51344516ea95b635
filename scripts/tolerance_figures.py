"""Measures the figures of docs/tolerance.md. Usage: tolerance_figures.py [PART...]"""

import copy
import random
import sys
from functools import partial

import torch
import transformers
from figures import race
from headline import SMOL, image, speech, text
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode

import attn8
from attn8.lab.measure.activations import call_of_layer
from attn8.lab.measure.models import load_model, load_tokenizer
from attn8.lab.measure.samples import default_text

DINO = "facebook/dinov2-small"
TOLERANCE = 0.03


class Errors(TorchFunctionMode):
    """Each head's true error under some tolerances, over the tolerance."""

    def __init__(self, *tolerances):
        super().__init__()
        self.ratios = {tolerance: [] for tolerance in tolerances}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        want = func(*args, **(kwargs or {}))
        for tolerance, ratios in self.ratios.items() if func is sdpa else ():
            misses = attn8.attention(*args, **kwargs, tolerance=tolerance) - want
            errors = misses.norm(dim=(2, 3)) / want.norm(dim=(2, 3))
            ratios += (errors / tolerance).flatten().tolist()
        return want


def applied_twin(model, **options):
    return attn8.apply(copy.deepcopy(model), **options)


def heads():
    jobs = (
        partial(image, DINO, 1, 896),
        partial(text, SMOL, 1, 4096),
        partial(speech, True),
        partial(text, "EleutherAI/pythia-70m", 1, 2048),
    )
    for job in jobs:
        model, inputs = job()
        with Errors(0.01, TOLERANCE, 0.1) as errors:
            model(**inputs)
        for tolerance, x in errors.ratios.items():
            over = sum(ratio > 1 for ratio in x)
            print(job.args, tolerance, f"{over} of {len(x)} over, worst {max(x):.2f} of it")


def lengths():
    cases = [(DINO, 4, side) for side in (630, 896, 1260, 1792)]
    for name, layer, length in cases + [(SMOL, 6, tokens) for tokens in (2048, 4096, 8192)]:
        problem = call_of_layer(name, layer, length)
        tensors = [x.data for x in problem.operands]
        if problem.queries > 10_000:
            tensors = [x[:, ::2] for x in tensors]  # SDPA takes seconds for each head.
        options = {"is_causal": problem.right is not None, "enable_gqa": True}
        sparse = partial(attn8.attention, *tensors, **options, tolerance=TOLERANCE)
        with attn8.record() as calls:
            sparse()
        race(
            f"{name}, {problem.queries} tokens, {calls[0].density:.0%} computed",
            3 if problem.queries > 5000 else 7,
            sdpa=partial(sdpa, *tensors, **options),
            dense=partial(attn8.attention, *tensors, **options),
            tolerance=sparse,
        )


def whole_model():
    model, inputs = image(DINO, 1, 896)
    models = {
        "float32": model,
        "tolerance": applied_twin(model, tolerance=TOLERANCE),
        "linear": applied_twin(model, linear=True),
        "both": applied_twin(model, tolerance=TOLERANCE, linear=True),
    }
    want, *others = (each(**inputs)[0] for each in models.values())
    cosines = [f"{torch.cosine_similarity(x, want, dim=-1).mean():.5f}" for x in others]
    runs = {name: partial(each, **inputs) for name, each in models.items()}
    race(f"token cosines {', '.join(cosines)}", 7, **runs)


def recall():
    """Numbers are planted along 8,000 tokens of prose, and asked for by their first digits."""
    model = load_model(transformers.AutoModelForCausalLM, SMOL)
    encode = load_tokenizer(SMOL).encode
    names = [
        "red",
        "green",
        "blue",
        "black",
        "white",
        "yellow",
        "purple",
        "orange",
        "silver",
        "golden",
        "brown",
        "pink",
    ]
    chance, prose, tokens, asked = random.Random(0), encode(default_text()), [], []
    facts = [
        (encode(f" The code of the {x} door is "), encode(str(chance.randrange(10**6, 10**7))))
        for x in names
    ]
    for index, (question, answer) in enumerate(facts):
        tokens += prose[635 * index : 635 * (index + 1)] + question + answer + encode(".")
    for question, answer in chance.sample(facts, len(facts)):
        tokens += question
        asked += range(len(tokens) + 2, len(tokens) + len(answer))
        tokens += answer + encode(".")
    tokens, asked = torch.tensor([tokens]), torch.tensor(asked)
    models = {"float32": model, "dense": applied_twin(model)}
    for name, each in (models | {"tolerance": applied_twin(model, tolerance=TOLERANCE)}).items():
        logits = each(tokens, logits_to_keep=asked - 1, use_cache=False).logits[0]
        right = (logits.argmax(-1) == tokens[0, asked]).view(len(facts), -1)
        loss = torch.nn.functional.cross_entropy(logits, tokens[0, asked])
        print(
            f"{name}, {tokens.numel()} tokens: {right.all(1).sum()} of {len(facts)} codes, "
            f"{right.sum()} of {right.numel()} digits, perplexity {loss.exp():.3f}"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (heads, lengths, whole_model, recall)}
    with torch.no_grad():
        for name in sys.argv[1:] or parts:
            parts[name]()
