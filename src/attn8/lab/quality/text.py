"""attn8 eval text: a causal language model on windows of a text."""

import functools
import hashlib
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from attn8.checkpoints.hub import IncompleteError, load_pretrained
from attn8.hosts.transformers.cache import Attn8Cache
from attn8.hosts.transformers.cache_layers import bytes_of
from attn8.lab.measure.arms import CACHES
from attn8.lab.measure.models import load_config, load_model
from attn8.lab.measure.samples import default_text
from attn8.lab.quality.runner import Settings, Task
from attn8.spec.files import read_text

_USUAL_LENGTHS = (512, 1024, 2048)
_CHARACTERS_PER_TOKEN = 16  # More than any tokenizer averages.
_ROWS_AT_ONCE = 256
_DECODED_TOKENS = 128
_MOST_ROUNDING = {4: 1e-4, 2: 1e-2}  # By the bytes of the dtype.


def _load_causal_model(settings: Settings) -> Any:
    name, config = settings.model, load_config(settings.model)
    remedy = "for an encoder use attn8 eval embeddings, and for any model attn8 check"
    refusal = ValueError(f"{name} is no causal language model, so it has no perplexity; {remedy}")
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise refusal
    try:
        model = load_model(transformers.AutoModelForCausalLM, name, settings.dtype, settings.device)
    except IncompleteError as error:
        raise ValueError(f"{error}; {remedy}") from None
    if _sees_ahead(model):
        raise refusal
    return model


@torch.no_grad()
def _sees_ahead(model: Any) -> bool:
    """Encoders load as causal models too, and then know the tokens that they are scored on."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = torch.tensor([[3, 4, 5, 6], [3, 7, 8, 9]], device=model.device) * vocabulary // 16
    first, second = model(tokens, use_cache=False).logits[:, 0].float()
    return bool((first - second).norm() > _MOST_ROUNDING[model.dtype.itemsize] * first.norm())


def _dataset_text(name: str, characters: int) -> str:
    from datasets import load_dataset

    path, _, subset = name.partition(":")
    splits = load_pretrained(load_dataset, path, name=subset or None, streaming=True)
    parts, size = [], 0
    for row in splits["test" if "test" in splits else next(iter(splits))]:
        if "text" not in row:
            raise ValueError(f"{name} has no column 'text', only {', '.join(row)}")
        parts.append(str(row["text"] or ""))  # An empty cell arrives as None.
        if (size := size + len(parts[-1])) > characters:
            break
    return "\n\n".join(parts)


def text_task(
    settings: Settings, file: Path | None, dataset: str | None, lengths: list[int], windows: int
) -> Task:
    if file is not None and dataset is not None:
        raise ValueError("pass --text or --dataset, not both")
    characters = _CHARACTERS_PER_TOKEN * windows * max(lengths or _USUAL_LENGTHS)
    text = (
        read_text(file)
        if file
        else _dataset_text(dataset, characters)
        if dataset
        else default_text()
    )
    model = _load_causal_model(settings)
    tokenizer = load_pretrained(transformers.AutoTokenizer.from_pretrained, settings.model)
    tokens = tokenizer(text[:characters], return_tensors="pt").input_ids[0].to(settings.device)
    limit = min(
        len(tokens), getattr(model.config.get_text_config(), "max_position_embeddings", len(tokens))
    )
    lengths = lengths or sorted({min(length, limit) for length in _USUAL_LENGTHS})
    if not 2 <= min(lengths) <= max(lengths) <= limit:
        raise ValueError(f"lengths must be from 2 to {limit}, which the text and the model allow")
    spans = [
        (n, start) for n in lengths for start in range(0, min(windows * n, len(tokens) - n + 1), n)
    ]

    def load(index: int) -> torch.Tensor:
        length, start = spans[index]
        return tokens[start : start + length]  # type: ignore[no-any-return]

    def run(window: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return model(window[None], use_cache=False).logits[0, :-1], window[1:]

    config = {"text_hash": hashlib.sha256(text[:characters].encode()).hexdigest()[:16]}
    items = [f"{length} tokens from {start}" for length, start in spans]
    metrics = ["perplexity", "perplexity_change_percent", "kl", "top1_agreement"]

    def keep(index: int, arm: str, output: Any) -> dict[str, Any]:
        return {"group": f"{spans[index][0]} tokens"}

    task = Task("text", config, model, items, load, run, _score, metrics, keep)
    if CACHES.keys() & {settings.baseline, *settings.tests}:
        task.decode, task.score = functools.partial(_decode, model), _score_with_cache
        task.metrics.append("cache_size_percent")
        task.notes.append(
            f"Every arm reads a window's start at once and its last {_DECODED_TOKENS} tokens one "
            "at a time. Only those are scored; the time is that of both parts."
        )
    return task


def _decode(model: Any, window: torch.Tensor, bits: int | None) -> tuple[Any, ...]:
    """The logits of the last tokens, their targets, and the bytes of the cache."""
    takes = inspect.signature(model.forward).parameters
    keyword = next((x for x in ("cache", "past_key_values") if x in takes), None)
    if keyword is None:
        raise ValueError(f"{type(model).__name__} takes no cache")
    config, start = model.config, max(1, len(window) - _DECODED_TOKENS)
    cache = transformers.DynamicCache(config=config) if bits is None else Attn8Cache(config, bits)
    options = {keyword: cache} | ({"logits_to_keep": 1} if "logits_to_keep" in takes else {})
    parts = window[None, :-1].tensor_split(list(range(start, len(window) - 1)), 1)
    logits = [model(part, use_cache=True, **options).logits[0, -1].clone() for part in parts]
    return torch.stack(logits), window[start:], sum(map(bytes_of, cache.layers))


def _score_with_cache(got: tuple[Any, ...], want: tuple[Any, ...]) -> dict[str, float]:
    return _score(got[:2], want[:2]) | {"cache_size_percent": 100 * got[2] / max(1, want[2])}


def _score(got: tuple[torch.Tensor, ...], want: tuple[torch.Tensor, ...]) -> dict[str, float]:
    totals = torch.zeros(4, dtype=torch.float64)
    for ours, theirs, targets in zip(
        *(x.split(_ROWS_AT_ONCE) for x in (got[0], *want)), strict=True
    ):
        ours, theirs = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        terms = (
            -ours.gather(1, targets[:, None]),
            -theirs.gather(1, targets[:, None]),
            theirs.exp() * (theirs - ours),
            ours.argmax(-1) == theirs.argmax(-1),
        )
        totals += torch.stack([term.double().sum() for term in terms]).cpu()
    loss, baseline_loss, kl, agreement = totals / len(want[1])
    return {
        "perplexity": float(loss.exp()),
        "perplexity_change_percent": 100 * abs(float((loss - baseline_loss).expm1())),
        "kl": float(kl),
        "top1_agreement": float(agreement),
    }
