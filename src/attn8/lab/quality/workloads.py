"""attn8 check: a job like the user's own, for a transformers model or a diffusers pipeline."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from attn8.lab.measure import models
from attn8.lab.measure.media import list_files
from attn8.lab.measure.reference import Follower
from attn8.lab.measure.samples import SPEECH, default_text, sample_inputs
from attn8.lab.quality import prompts
from attn8.lab.quality.embeddings import own_pooling, pool
from attn8.lab.quality.images import Generation, Painter
from attn8.lab.quality.speech import Transcriber
from attn8.spec.files import UnreadableError, read_text

_SAMPLE_TOKENS, _PROMPT_TOKENS, _MOST_TOKENS, _NEW_TOKENS = 512, 64, 8192, 32
_COMPARED_LOGITS = 64  # All of a long text's would take gigabytes for each arm.
_MOST_TEXTS, _MOST_PROMPTS = 128, 4  # The job runs dozens of times.
_STEPS = 4
_SAMPLE_PROMPT = "a lighthouse on a cliff at sunset"


class Job(NamedTuple):
    model: Any
    run: Callable[[Any], Any]


@dataclass
class Workload:
    """What the command was asked for. None leaves the choice to the kind of model."""

    name: str
    inputs: list[str]
    dtype: str
    device: str
    batch: int = 1
    length: int | None = None
    lines: bool | None = None
    generate: int | None = None
    steps: int | None = None
    notes: list[str] = field(default_factory=list)

    def job(self) -> Job:
        if models.is_a_pipeline(self.name):
            return _painting(self)
        config = models.load_config(self.name)
        if config.model_type == "whisper":
            return _transcribing(self)
        model = models.load_model(_class_of(config), self.name, self.dtype, self.device)
        return (_on_texts if model.main_input_name == "input_ids" else _on_media)(self, model)

    def takes_only(self, *options: str) -> None:
        for option in (x.name for x in fields(self) if x.default is None):
            if option not in options and getattr(self, option) is not None:
                raise ValueError(f"--{option} means nothing for {self.name}; leave it out")

    def files(self) -> list[Any]:
        return list_files([Path(x) for x in self.inputs]) if self.inputs else []

    def readable(self, items: list[Any], load: Callable[[Any], list[Any]]) -> list[Any]:
        """All that these hold. Each that cannot be read is named."""
        loaded, faults = [], []
        for item in items:
            try:
                loaded += load(item)
            except UnreadableError as error:
                faults.append(str(error))
        if not loaded:
            raise ValueError("; ".join(faults))
        self.notes += [f"Skipped: {fault}" for fault in faults]
        return loaded

    def filled(self, items: list[Any]) -> list[Any]:
        """Repeated, if they are too few for one batch."""
        return [items[i % len(items)] for i in range(max(len(items), self.batch))]

    def batches(self, items: list[Any]) -> list[list[Any]]:
        return [items[i : i + self.batch] for i in range(0, len(items), self.batch)]

    def describe(self, action: str, count: int, shapes: list[Any]) -> None:
        ends = (" x ".join(map(str, x)) for x in (min(shapes), max(shapes)))
        source = f"{count} of your inputs" if self.inputs else "a sample input"
        self.notes.append(
            f"The job {action} on {source}, of size {' to '.join(dict.fromkeys(ends))}, "
            f"in batches of {self.batch}."
        )


def _class_of(config: Any) -> Any:
    """The checkpoint's own, unless its head served only to train it."""
    name = (config.architectures or [""])[0]
    is_for_training = "MaskedLM" in name or "PreTraining" in name
    return (not is_for_training and getattr(transformers, name, None)) or transformers.AutoModel


def _job_of(work: Workload, model: Any, batches: list[Any], run: Callable[[Any], Any]) -> Job:
    def run_all(_: Any) -> Any:
        try:
            outputs = [run(x) for x in batches]
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise ValueError(
                f"cannot run {work.name} on this input ({error}); "
                "call attn8.check with your own job"
            ) from error
        return outputs[0] if len(outputs) == 1 else outputs

    return Job(model, run_all)


def _stacked(work: Workload, items: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    """Batches of the items that have one shape."""
    ordered = sorted(work.filled(items), key=lambda x: x[name].shape)
    return [
        {
            key: torch.cat([x[key] for x in batch]) if isinstance(first, torch.Tensor) else first
            for key, first in batch[0].items()
        }
        for _, alike in groupby(ordered, lambda x: x[name].shape)
        for batch in work.batches(list(alike))
    ]


def _on_media(work: Workload, model: Any) -> Job:
    work.takes_only("length")
    files, name = work.files() or [None], model.main_input_name
    items = work.readable(files, lambda x: [sample_inputs(model, work.name, x, work.length)])
    work.describe(f"runs {type(model).__name__}", len(items), [x[name].shape[1:] for x in items])
    return _job_of(work, model, _stacked(work, items, name), lambda x: model(**x)[0])


def _transcribing(work: Workload) -> Job:
    work.takes_only()
    speech = Transcriber(work.name, work.dtype, work.device)
    windows = work.readable(work.files() or [SPEECH], speech.load)
    beams = speech.beams_of_the_pipeline()
    work.notes.append(
        f"The job is to transcribe with {beams} beam{'s' * (beams > 1)}, as transformers' pipeline "
        "does. Its drift is the share of words changed."
    )
    batches = _stacked(work, windows, speech.model.main_input_name)
    return Job(speech.model, lambda _: speech.run(batches, num_beams=beams))


def _painting(work: Workload) -> Job:
    work.takes_only("length", "lines", "steps")
    generation = Generation(steps=work.steps or _STEPS, height=work.length, width=work.length)
    painter = Painter(work.name, work.dtype, work.device, generation)
    if work.inputs:
        items = painter.checked(
            [x for (x,) in _texts(work, _MOST_PROMPTS, by_lines=True, takes_words=True)]
        )
    else:
        items = [_SAMPLE_PROMPT] if painter.takes_prompts else painter.usual(1)
    batches = work.batches(work.filled(items))
    work.notes.append(
        f"The job paints {sum(map(len, batches))} images in {generation.steps} steps, "
        f"in batches of {work.batch}. Its drift is that of the pixels. "
        "More --steps give the denoiser a larger share."
    )
    return _job_of(work, painter.pipeline, batches, lambda batch: painter.paint(batch, 0))


def _texts(
    work: Workload, most: int, by_lines: bool, takes_words: bool = False, takes_pairs: bool = False
) -> list[tuple[str, ...]]:
    """Each is one text or a pair. An argument is a file or folder, or else a text with a space."""
    items: list[str | Path] = []
    for x in work.inputs:
        # Unlike Path.exists, this takes a name of any length.
        is_a_path = os.path.lexists(x) or Path(x).suffix[1:].isalnum()
        is_text = (" " in x or takes_words) and not is_a_path
        items += [x] if is_text else list_files([Path(x)])

    def load(item: str | Path) -> list[tuple[str, ...]]:
        try:
            if isinstance(item, str):
                texts = [item]
            elif not _is_a_list(work, item, by_lines):
                texts = [read_text(item)]
            elif item.suffix.lower() in prompts.READERS:
                return _from_table(work, item, takes_pairs)
            else:
                texts = read_text(item).split("\n")
        except (ValueError, OSError) as error:
            raise UnreadableError(str(error)) from None
        if not any(map(str.strip, texts)):
            raise UnreadableError(f"{str(item)!r} holds no text")
        # Tokenizers refuse a lone surrogate.
        return [(x.encode(errors="replace").decode(),) for x in texts if x.strip()]

    texts, most = work.readable(items, load), max(most, work.batch)
    if len({*map(len, texts)}) > 1:
        raise ValueError("some of the inputs are pairs and others single texts; check them apart")
    if len(texts) > most:
        work.notes.append(f"{most} of the {len(texts)} texts stand for all.")
        return [texts[i * len(texts) // most] for i in range(most)]
    return texts


def _from_table(work: Workload, file: Path, takes_pairs: bool) -> list[tuple[str, ...]]:
    rows = prompts.load_rows(file, *[prompts.SECOND_OF_PAIRS] * takes_pairs)
    names = [*dict.fromkeys(name for row in rows for name in row.others)]
    first = next((x for x in prompts.FIRST_OF_PAIRS if x in names and takes_pairs), None)
    if unused := [name for name in names if name != first]:
        work.notes.append(f"These columns of {file.name} are left out: {', '.join(unused)}.")
    if first is None:
        return [(row.text,) for row in rows]
    if lacking := sum(first not in row.others for row in rows):
        work.notes.append(f"{lacking} rows of {file.name} have no {first}, and are left out.")
    return [(row.others[first], row.text) for row in rows if first in row.others]


def _is_a_list(work: Workload, file: Path, by_lines: bool) -> bool:
    """The files of a folder are documents, unless --lines says otherwise."""
    if work.lines is not None:
        return work.lines
    is_named, suffix = file in map(Path, work.inputs), file.suffix.lower()
    return is_named and suffix in prompts.READERS and (by_lines or suffix != ".txt")


def _on_texts(work: Workload, model: Any) -> Job:
    generates = model.can_generate()
    work.takes_only("length", "lines", *["generate"] * generates)
    new = (_NEW_TOKENS if work.generate is None else work.generate) * generates
    tokenizer = models.load_tokenizer(work.name)
    tokenizer.padding_side = (
        "left" if generates and not model.config.is_encoder_decoder else "right"
    )
    limit = models.most_tokens(model, tokenizer) - new
    usual = _MOST_TOKENS if work.inputs else _PROMPT_TOKENS if new else _SAMPLE_TOKENS
    length = work.length or min(usual, limit, models.own_length(work.name) or limit)
    takes_pairs = type(model).__name__.endswith("ForSequenceClassification")
    texts: list[tuple[str, ...]] = [(default_text(),)]
    if work.inputs:
        texts = _texts(work, _MOST_TEXTS, not generates, takes_pairs=takes_pairs)
    are_pairs = len(texts[0]) == 2

    def tokenized(batch: list[tuple[str, ...]], **options: Any) -> Any:
        return tokenizer(*map(list, zip(*batch, strict=True)), truncation=True, **options)

    counts = [len(x) for x in tokenized(texts, max_length=max(1, length)).input_ids]
    if not 0 < min(counts) <= max(counts) <= limit:
        raise ValueError(
            f"the model takes 1 to {limit} tokens, not {max(counts) if min(counts) else 0}; "
            "change the text, --length or --generate"
        )
    # The types of tokens part a pair, for the models whose tokenizers give any.
    options = {"padding": work.batch > 1, "return_token_type_ids": None if are_pairs else False}
    ordered = sorted(work.filled(texts), key=lambda x: sum(map(len, x)))  # For less padding.
    batches = [
        tokenized(batch, return_tensors="pt", max_length=length, **options).to(model.device)
        for batch in work.batches(ordered)
    ]
    action = f"generates {new} tokens with" if new else "runs"
    work.describe(f"{action} {type(model).__name__}", len(texts), [(x,) for x in counts])
    if are_pairs:
        work.notes.append("Each input is a pair of texts.")
    elif takes_pairs and model.config.num_labels == 1:
        work.notes.append(
            "Each input is one text. For pairs, give a table with a column called query."
        )
    if work.inputs and (cut := counts.count(length)):
        work.notes.append(f"{cut} of the texts were cut at {length} tokens.")
    if new:
        work.notes.append(
            "Every line follows the text that the model writes without attn8. "
            "The drift is that of each next token's probabilities."
        )
        followed = [(x, Follower()) for x in batches]
        return _job_of(work, model, followed, lambda x: _generated(model, tokenizer, new, *x))
    is_an_encoder = type(model) is type(model.base_model)
    pooling = own_pooling(work.name) if is_an_encoder else None
    return _job_of(work, model, batches, lambda batch: _forward(model, batch, pooling))


def _forward(model: Any, batch: Any, pooling: str | None) -> Any:
    takes = inspect.signature(model.forward).parameters
    options = {"use_cache": False, "logits_to_keep": _COMPARED_LOGITS}
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = batch.input_ids
    out = model(**batch, **{key: x for key, x in options.items() if key in takes})[0]
    if pooling is not None:
        return pool(out, batch.attention_mask, pooling)
    return out[batch.attention_mask[:, -out.shape[1] :].bool()] if out.ndim == 3 else out


def _generated(model: Any, tokenizer: Any, count: int, batch: Any, follower: Follower) -> Any:
    follower.scores.clear()
    model.generate(
        **batch, min_new_tokens=count, max_new_tokens=count, do_sample=False, num_beams=1,
        pad_token_id=tokenizer.pad_token_id, logits_processor=[follower],
    )  # fmt: skip
    return torch.stack(follower.scores).float().softmax(-1)
