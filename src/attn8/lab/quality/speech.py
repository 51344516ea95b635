"""attn8 eval speech: transcripts against the baseline's."""

from pathlib import Path
from typing import Any

import jiwer
import transformers
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from attn8.checkpoints.hub import load_pretrained
from attn8.lab.measure.media import list_files
from attn8.lab.measure.models import load_config, load_model
from attn8.lab.measure.samples import SPEECH, sound_inputs
from attn8.lab.quality.runner import Settings, Task


class Transcriber:
    """Whisper, or a model with a CTC head, such as wav2vec2."""

    def __init__(self, name: str, dtype: str, device: str) -> None:
        config = load_config(name)
        self._generates = config.model_type == "whisper"
        if not (self._generates or type(config) in transformers.MODEL_FOR_CTC_MAPPING):
            raise ValueError(f"{name} is a {config.model_type}, neither Whisper nor a CTC model")
        kinds = transformers.AutoModelForCTC, transformers.WhisperForConditionalGeneration
        self.model = load_model(kinds[self._generates], name, dtype, device)
        self._processor = load_pretrained(transformers.AutoProcessor.from_pretrained, name)

    def load(self, file: Path) -> list[dict[str, Any]]:
        return sound_inputs(self.model, self._processor.feature_extractor, file)

    def beams_of_the_pipeline(self) -> int:
        """The checkpoint's own number, or else that of transformers' pipeline."""
        usual = transformers.AutomaticSpeechRecognitionPipeline._default_generation_config
        return int(self.model.generation_config.num_beams or usual.num_beams)

    def run(self, windows: list[dict[str, Any]], **generation: Any) -> str:
        return " ".join(x.strip() for each in windows for x in self._transcribe(each, generation))

    def _transcribe(self, inputs: dict[str, Any], generation: dict[str, Any]) -> Any:
        if self._generates:
            tokens = self.model.generate(**inputs, **generation)
            return self._processor.batch_decode(tokens, skip_special_tokens=True)
        # Its blanks part repeated letters, so they must reach the tokenizer.
        return self._processor.tokenizer.batch_decode(self.model(**inputs).logits.argmax(-1))


def speech_task(settings: Settings, paths: list[Path]) -> Task:
    files = list_files(paths or [SPEECH])
    transcriber = Transcriber(settings.model, settings.dtype, settings.device)
    normalise = BasicTextNormalizer()

    def load(index: int) -> Any:
        return transcriber.load(files[index])

    def score(got: str, want: str) -> dict[str, float]:
        heard, due = normalise(got).strip(), normalise(want).strip()
        return {"word_error_rate": float(jiwer.wer(due, heard) if due else bool(heard))}

    def keep(index: int, arm: str, transcript: str) -> dict[str, Any]:
        return {"transcript": transcript}

    items = [str(file) if paths else file.name for file in files]
    model, metrics = transcriber.model, ["word_error_rate"]
    return Task(
        "speech", {}, model, items, load, transcriber.run, score, metrics, keep, files=files
    )
