"""attn8 eval speech: Whisper's transcripts against the baseline's."""

from pathlib import Path
from typing import Any

import jiwer
import transformers
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from attn8.measure.hub import load_pretrained
from attn8.measure.media import list_files, open_sound
from attn8.quality.runner import Settings, Task
from attn8.quality.text import load_model

_SAMPLE = Path(__file__).with_name("synthetic-speech.ogg")  # Spoken by espeak-ng.


def speech_task(settings: Settings, paths: list[Path]) -> Task:
    files = list_files(paths or [_SAMPLE])
    model = load_model(transformers.WhisperForConditionalGeneration, settings)
    processor = load_pretrained(transformers.WhisperProcessor.from_pretrained, settings.model)
    extractor, normalise = processor.feature_extractor, BasicTextNormalizer()

    def load(index: int) -> Any:
        sound, window = open_sound(files[index], extractor.sampling_rate), extractor.n_samples
        windows = [sound[start : start + window] for start in range(0, len(sound), window)]
        features = extractor(windows, sampling_rate=extractor.sampling_rate, return_tensors="pt")
        return features.input_features.to(model.device, model.dtype)

    def run(features: Any) -> str:
        parts = (
            processor.batch_decode(model.generate(x[None]), skip_special_tokens=True)[0]
            for x in features
        )
        return " ".join(part.strip() for part in parts)

    def score(got: str, want: str) -> dict[str, float]:
        heard, due = normalise(got).strip(), normalise(want).strip()
        return {"word_error_rate": float(jiwer.wer(due, heard) if due else bool(heard))}

    def keep(index: int, arm: str, transcript: str) -> dict[str, Any]:
        return {"transcript": transcript}

    items = [str(file) if paths else file.name for file in files]
    return Task("speech", {}, model, items, load, run, score, ["word_error_rate"], keep)
