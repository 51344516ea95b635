"""Whisper in CTranslate2's int8."""

import tempfile
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from attn8.lab.measure.peers import UnavailableError, find


class CTranslate2Int8:
    """It generates after `prompt`, the tokens with which transformers starts the decoder."""

    def __init__(self, config: Any, name: str, prompt: Tensor | None) -> None:
        if config.model_type != "whisper":
            raise UnavailableError("it is measured on Whisper only")
        self._prompt, self._end = prompt, config.eos_token_id
        with tempfile.TemporaryDirectory() as folder:
            converter = find("ctranslate2.converters", "TransformersConverter")(name)
            converter.convert(folder, quantization="int8", force=True)
            self.weight_bytes = Path(folder, "model.bin").stat().st_size
            self._model = find("ctranslate2.models", "Whisper")(
                folder, compute_type="int8", intra_threads=torch.get_num_threads()
            )

    def _encoded(self, features: Tensor) -> Any:
        view = find("ctranslate2", "StorageView").from_array(features.contiguous().numpy())
        return self._model.encode(view, to_cpu=True)

    def __call__(self, input_features: Tensor, **_: Any) -> list[Tensor]:
        """The encoder's pass."""
        return [_tensor(self._encoded(input_features))]

    def _generate(self, encoded: Any, prompts: Tensor, count: int, **options: Any) -> Any:
        # It generates at most half of max_length.
        return self._model.generate(encoded, prompts.tolist(), max_length=2 * count, **options)

    def generate(
        self, input_features: Tensor, max_new_tokens: int, num_beams: int = 1, **_: Any
    ) -> Tensor:
        assert self._prompt is not None
        options = {"beam_size": num_beams, "suppress_tokens": [-1, self._end]}
        results = self._generate(
            self._encoded(input_features), self._prompt, max_new_tokens, **options
        )
        tokens = torch.tensor([x.sequences_ids[0] for x in results])
        if tokens.shape[1] != max_new_tokens:
            raise UnavailableError(f"it generated {tokens.shape[1]} tokens, not {max_new_tokens}")
        return tokens

    def scores(self, prompt: Tensor, tokens: Tensor, input_features: Tensor, **_: Any) -> Tensor:
        """It is made to choose the text that follows its prompt, and scores each step of that."""
        options = {"suppress_tokens": [], "suppress_blank": False, "return_logits_vocab": True}
        dictated, encoded = torch.cat([prompt, tokens[:-1].T], 1), self._encoded(input_features)
        results = self._generate(encoded, dictated, len(tokens), beam_size=1, **options)
        by_item = [torch.stack([*map(_tensor, x.logits[0])]) for x in results]
        return torch.stack(by_item, 1).flatten(0, 1)


def _tensor(view: Any) -> Tensor:
    return torch.tensor(numpy.array(view))
