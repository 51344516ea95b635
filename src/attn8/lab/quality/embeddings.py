"""attn8 eval embeddings: a text encoder's vectors, and who is near whom."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers

from attn8.lab.measure.arms import known_name
from attn8.lab.measure.models import (
    load_model,
    load_tokenizer,
    most_tokens,
    own_length,
    stored_settings,
)
from attn8.lab.measure.samples import default_text
from attn8.lab.quality.prompts import load_prompts
from attn8.lab.quality.runner import Settings, Task

# With their keys in sentence-transformers' config.
_POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}
_GROUP, _NEIGHBOURS = 512, 5
_SAMPLE_TEXTS, _SAMPLE_WORDS = 48, 150


def embeddings_task(
    settings: Settings, file: Path | None, length: int | None, batch: int, pooling: str | None
) -> Task:
    texts = load_prompts(str(file)) if file else _sample_texts()
    if len(texts := list(dict.fromkeys(texts))) < 3:
        raise ValueError(f"{file} has under three different texts, so none has a nearest neighbour")
    model = load_model(transformers.AutoModel, settings.model, settings.dtype, settings.device)
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        raise ValueError(f"{settings.model} is a {type(model).__name__}, not a text encoder")
    pooling = known_name("pooling", pooling or own_pooling(settings.model) or "mean", _POOLINGS)
    tokenizer = load_tokenizer(settings.model)
    tokenizer.padding_side = "right"
    limit = most_tokens(model, tokenizer)
    if (length := length or min(limit, own_length(settings.model) or 512)) > limit:
        raise ValueError(f"{settings.model} takes {limit} tokens; lower --length")
    count = math.ceil(len(texts) / _GROUP)
    groups = [range(i * len(texts) // count, (i + 1) * len(texts) // count) for i in range(count)]

    def load(index: int) -> list[Any]:
        own = sorted((texts[i] for i in groups[index]), key=len)  # For less padding.
        options = {"padding": True, "truncation": True, "max_length": length}
        return [
            tokenizer(own[i : i + batch], return_tensors="pt", **options).to(model.device)
            for i in range(0, len(own), batch)
        ]

    def run(batches: list[Any]) -> torch.Tensor:
        vectors = [pool(model(**x).last_hidden_state, x.attention_mask, pooling) for x in batches]
        return torch.cat(vectors)

    digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]
    config = {"text_hash": digest, "length": length, "batch": batch, "pooling": pooling}
    items = [f"texts {group.start + 1} to {group.stop}" for group in groups]
    metrics = ["cosine", "least_cosine", "neighbour_agreement"]
    notes = [f"Texts are cut at {length} tokens, and pooled by {pooling}."]
    return Task("embeddings", config, model, items, load, run, _score, metrics, notes=notes)


def _sample_texts() -> list[str]:
    words = default_text().split()
    return [" ".join(words[i * _SAMPLE_WORDS :][:_SAMPLE_WORDS]) for i in range(_SAMPLE_TEXTS)]


def own_pooling(name: str) -> str | None:
    """None unless the model is one of sentence-transformers'."""
    if not (stored := stored_settings(name, "1_Pooling/config.json")):
        return None
    used = (x for x, key in _POOLINGS.items() if stored.get(f"pooling_mode_{key}"))
    return next(used, str(stored.get("pooling_mode", "mean")).removesuffix("token"))


def pool(states: torch.Tensor, mask: torch.Tensor, pooling: str) -> torch.Tensor:
    if pooling == "mean":
        return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return states[torch.arange(len(states)), 0 if pooling == "cls" else mask.sum(1) - 1].float()


def _score(got: torch.Tensor, want: torch.Tensor) -> dict[str, float]:
    got, want = (torch.nn.functional.normalize(x.double().cpu()) for x in (got, want))
    count = min(_NEIGHBOURS, (len(want) - 1) // 2)  # With more, most would be everyone's.
    ours, theirs = ((x @ x.T).fill_diagonal_(-2).topk(count).indices for x in (got, want))
    cosines = (got * want).sum(1)
    kept = (ours[:, :, None] == theirs[:, None]).any(2).double().mean()
    return {
        "cosine": float(cosines.mean()),
        "least_cosine": float(cosines.min()),
        "neighbour_agreement": float(kept) if cosines.isfinite().all() else math.nan,
    }
