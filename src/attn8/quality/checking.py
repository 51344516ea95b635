"""attn8 check: a job for any transformers model, and a page of what was found."""

import inspect
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from attn8.advice.findings import MOST_DRIFT, Check
from attn8.measure.hub import load_pretrained
from attn8.measure.media import list_files
from attn8.measure.models import load_config, load_model, most_tokens
from attn8.measure.report import Report, Table, plot
from attn8.measure.samples import SPEECH, default_text, sample_inputs, text_inputs
from attn8.quality.speech import Transcriber
from attn8.spec.files import UnreadableError, read_text

_SAMPLE_TOKENS, _MOST_TOKENS = 512, 8192
_COMPARED_LOGITS = 64  # All of a long text's would take gigabytes for each arm.


class Job(NamedTuple):
    model: Any
    run: Callable[[Any], Any]
    notes: list[str]


def load_job(name: str, given: list[str], length: int | None, dtype: str, device: str) -> Job:
    """The inputs run one at a time."""
    config, notes = load_config(name), list[str]()
    if config.model_type == "whisper":
        if length is not None:
            raise ValueError("a sound has its own length; leave out --length")
        speech = Transcriber(name, dtype, device)
        sounds = _readable(_files(given) or [SPEECH], speech.load, notes)
        notes.append("The job is to transcribe, and its drift is the share of words changed.")
        return Job(speech.model, lambda _: [speech.run(x) for x in sounds], notes)

    model = load_model(_class_of(config), name, dtype, device)
    if model.main_input_name == "input_ids":
        inputs = _texts(model, name, given, length, notes)
    else:
        files: list[Any] = _files(given) or [None]
        inputs = _readable(files, lambda file: sample_inputs(model, name, file, length), notes)
    shapes = sorted({tuple(x[model.main_input_name].shape[1:]) for x in inputs})
    sizes = " to ".join(dict.fromkeys(" x ".join(map(str, x)) for x in (shapes[0], shapes[-1])))
    source = f"{len(inputs)} of your inputs" if given else "a sample input"
    notes.append(f"The job runs {type(model).__name__} on {source}, of size {sizes}.")
    takes = inspect.signature(model.forward).parameters
    options = {"use_cache": False, "logits_to_keep": _COMPARED_LOGITS}
    options = {key: x for key, x in options.items() if key in takes}

    def run(model: Any) -> list[Any]:
        try:
            return [model(**x, **options)[0] for x in inputs]
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise ValueError(
                f"cannot run {name} on this input ({error}); call attn8.check with your own job"
            ) from error

    return Job(model, run, notes)


def _class_of(config: Any) -> Any:
    """The checkpoint's own, unless its head served only to train it."""
    name = (config.architectures or [""])[0]
    is_for_training = "MaskedLM" in name or "PreTraining" in name
    return (not is_for_training and getattr(transformers, name, None)) or transformers.AutoModel


def _files(given: list[str]) -> list[Path]:
    return list_files([Path(x) for x in given]) if given else []


def _readable(items: list[Any], load: Callable[[Any], Any], notes: list[str]) -> list[Any]:
    loaded, faults = [], []
    for item in items:
        try:
            loaded.append(load(item))
        except UnreadableError as error:
            faults.append(str(error))
    if not loaded:
        raise ValueError(faults[0])
    notes += [f"Skipped: {fault}" for fault in faults]
    return loaded


def _texts(
    model: Any, name: str, given: list[str], length: int | None, notes: list[str]
) -> list[Any]:
    """An argument is a file or folder, or else the text itself if it has a space."""
    tokenizer = load_pretrained(transformers.AutoTokenizer.from_pretrained, name)
    length = length or min(most_tokens(model, tokenizer), _MOST_TOKENS if given else _SAMPLE_TOKENS)
    items: list[str | Path] = []
    for x in given:
        # Unlike Path.exists, this takes a name of any length.
        is_text = " " in x and not os.path.lexists(x) and not Path(x).suffix[1:].isalnum()
        items += [x] if is_text else _files([x])

    def load(item: str | Path) -> Any:
        try:
            text = item if isinstance(item, str) else read_text(item)
        except ValueError as error:
            raise UnreadableError(str(error)) from None
        if not text.strip():
            raise UnreadableError(f"{str(item)!r} holds no text")
        return text_inputs(model, tokenizer, text, length)

    inputs = _readable(items or [default_text()], load, notes)
    if given and (cut := sum(x["input_ids"].numel() == length for x in inputs)):
        notes.append(f"{cut} of the texts were cut at {length} tokens.")
    return inputs


def page_of(name: str, found: Check) -> Report:
    def draw(axes: Any) -> None:
        axes.plot(0, 1, "s", color="grey", label="without attn8")
        for trial in (x for x in found._trials if math.isfinite(x.drift)):
            ratio = trial.ratio
            margins = [[ratio.value - ratio.low], [ratio.high - ratio.value]]
            axes.errorbar(
                100 * trial.drift, ratio.value, margins, fmt="o", capsize=3, label=trial.line
            )
        axes.axhline(1, color="grey", linewidth=1)
        axes.axvline(100 * MOST_DRIFT, color="grey", linewidth=1, linestyle=":")
        axes.set(xlabel="drift of the output, %", ylabel="speed-up", ylim=(0, None))
        axes.legend(loc="lower right")

    return Report(
        f"attn8 check: {name}",
        [found._verdict(), *found._remarks()],
        Table("Lines to paste", list(found._rows())),
        pictures=lambda: [plot("Speed against drift; the dotted line is the limit", draw)],
    )
