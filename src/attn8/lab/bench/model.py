"""One arm on one transformers model, inside a worker."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from attn8.dispatch.record import record
from attn8.hosts.convert import weight_bytes
from attn8.lab.bench.config import ModelCase
from attn8.lab.bench.kernel import output_hash
from attn8.lab.measure import arms
from attn8.lab.measure.llama_cpp import why_unavailable
from attn8.lab.measure.model_runtimes import in_runtime, is_installed
from attn8.lab.measure.models import load_config, load_model
from attn8.lab.measure.peers import UnavailableError
from attn8.lab.measure.reference import Reference, generate
from attn8.lab.measure.usage import sampled
from attn8.timing import time_call

_NATIVE = {"sdpa": "sdpa", "eager": "eager", "flex": "flex_attention"}
_USUAL_TOKENS = 512


class _TokenClock:
    """A streamer for generate, which hands it the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class ModelBench:
    def __init__(self, case: ModelCase, arm: str, device: torch.device) -> None:
        if arm not in (*arms.FOR_MODELS, *arms.MODEL_RUNTIMES) and arms.own_options(arm) is None:
            raise UnavailableError("it is measured on kernels only")
        self._case, self._arm, self._device = case, arm, device
        self._model = _load(case, arm, device)
        if case.hub_kernels:  # They are chosen for the device that the model is on.
            self._model.set_use_kernels(True)
        self._inputs = _inputs(self._model, case)
        # To noise, Whisper answers with tokens that no other runtime can be made to follow.
        is_transcribing = case.generate and self._model.config.model_type == "whisper"
        if case.real_input or is_transcribing:
            self._inputs |= _real_inputs(self._model, case, self._inputs)
        self._reference = (
            None if arm in _NATIVE else Reference(self._model, self._inputs, case.generate)
        )
        if self._reference is not None and arm in arms.MODEL_RUNTIMES:
            if reason := why_unfit(arm, self._model.config, case):
                raise UnavailableError(reason)
            self._model = in_runtime(arm, case.name, self._model, self._inputs, self._reference)
        elif arm not in _NATIVE:
            arms.run_as(self._model, arm, device, backend=case.backend)
        if case.compile != "none":
            self._model.forward = torch.compile(self._model.forward, mode=case.compile)

    def facts(self) -> dict[str, Any]:
        # Uncompiled, since compiled code has no boundary at which to time attention.
        with torch.compiler.set_stance("force_eager"), record() as calls:
            out = self._run(_TokenClock())
            coverage = arms.coverage(calls) if arms.own_options(self._arm) else None
            with self._timing_attention() as attention:
                total = time_call(lambda: self._run(_TokenClock()), self._device)
            closeness = self._reference.closeness(self._model) if self._reference else {}
        if coverage and not coverage["low_precision"]:
            reasons = "; ".join(coverage["fallbacks"]) or "it met no attention"
            raise UnavailableError(f"it fell back to exact attention: {reasons}")
        for _ in range(self._case.warmup):
            self.sample()
        with sampled(self._device) as usage:
            self.sample()
        share = sum(attention) / total if attention else None
        size = getattr(self._model, "weight_bytes", None) or weight_bytes(self._model)
        facts = {"hash": output_hash(out), "coverage": coverage, "attention_share": share}
        return facts | {"weight_bytes": size, **closeness, **usage}

    def sample(self) -> dict[str, float]:
        clock, start = _TokenClock(), time.perf_counter()
        figures = {"seconds": time_call(lambda: self._run(clock), self._device)}
        if steps := clock.times[1:]:
            figures["first_token"] = steps[0] - start
            figures["tokens_per_second"] = self._case.batch * len(steps) / figures["seconds"]
            if len(steps) > 1:
                figures["between_tokens"] = (steps[-1] - steps[0]) / (len(steps) - 1)
        return figures

    def _run(self, clock: _TokenClock) -> Any:
        count = self._case.generate
        if not count:
            return self._model(**self._inputs)[0]
        return generate(self._model, self._inputs, count, streamer=clock)

    @contextlib.contextmanager
    def _timing_attention(self) -> Iterator[list[float]]:
        seconds: list[float] = []
        look_up = ALL_ATTENTION_FUNCTIONS.get_interface

        def timed_interface(*names: Any) -> Any:
            def timed(*args: Any, **kwargs: Any) -> Any:
                results = []
                seconds.append(
                    time_call(
                        lambda: results.append(look_up(*names)(*args, **kwargs)), self._device
                    )
                )
                return results[0]

            return timed

        with mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", timed_interface):
            yield seconds


def why_unfit(arm: str, config: Any, case: ModelCase) -> str | None:
    """Why another runtime is not measured on this case."""
    if case.device != "cpu" or case.compile != "none":
        return "it is measured on the CPU, uncompiled, only"
    if arm == arms.LLAMA_CPP:
        return (
            "it is measured for a batch of one only" if case.batch > 1 else why_unavailable(config)
        )
    if arm == arms.CTRANSLATE2:
        fits = config.model_type == "whisper" and case.generate and case.dtype == "float32"
        return None if fits else "it is measured on Whisper's generation, from float32, only"
    fits = not case.generate and case.dtype == "float32"
    return None if fits else "it is measured on one forward pass, from float32, only"


def installed_peers(case: ModelCase) -> list[str]:
    """The other runtimes that are here and can run this case."""
    config = load_config(case.name)
    return [x for x in arms.MODEL_RUNTIMES if is_installed(x) and not why_unfit(x, config, case)]


def _real_inputs(model: Any, case: ModelCase, noise: dict[str, Any]) -> dict[str, Any]:
    from attn8.lab.measure.samples import sample_inputs

    name = model.main_input_name
    length = noise[name].shape[-1]
    if name not in ("input_ids", "pixel_values") and model.config.model_type != "whisper":
        raise UnavailableError(f"there is no real {name} of a chosen length")
    try:
        real = sample_inputs(model, case.name, None, length if name != "input_features" else None)[
            name
        ]
    except ValueError as error:
        raise UnavailableError(str(error)) from None
    return {name: real.expand_as(noise[name]).contiguous()}


def _load(case: ModelCase, arm: str, device: torch.device) -> Any:
    config = load_config(case.name)
    kind: Any = transformers.AutoModel
    if case.generate and not config.is_encoder_decoder:
        kind = transformers.AutoModelForCausalLM
    elif case.generate:
        speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        kind = (
            transformers.AutoModelForSpeechSeq2Seq if speech else transformers.AutoModelForSeq2SeqLM
        )
    options = {"attn_implementation": _NATIVE.get(arm), "use_kernels": False}
    return load_model(kind, case.name, case.dtype, device, **options)


def _inputs(model: Any, case: ModelCase) -> dict[str, Any]:
    torch.manual_seed(0)
    config, name = model.config, model.main_input_name
    floats = {"dtype": model.dtype, "device": model.device}
    inputs: dict[str, Any]
    if name == "input_ids":
        text = config.get_text_config()
        limit = getattr(text, "max_position_embeddings", None) or 2**24
        length = case.length or min(_USUAL_TOKENS, limit - case.generate)
        if not 0 < length <= limit - case.generate:
            raise UnavailableError(f"the model takes {limit} tokens, input and generated together")
        tokens = torch.randint(
            text.vocab_size // 4, text.vocab_size // 2, (case.batch, length), device=model.device
        )
        inputs = {name: tokens, "attention_mask": torch.ones_like(tokens)}
    elif name == "pixel_values":
        side = case.length or config.image_size
        inputs = {
            name: torch.randn(case.batch, getattr(config, "num_channels", 3), side, side, **floats)
        }
        if side != config.image_size and config.model_type != "dinov2":
            inputs["interpolate_pos_encoding"] = True
    elif name == "input_features":
        frames = case.length or 2 * config.max_source_positions
        inputs = {name: torch.randn(case.batch, config.num_mel_bins, frames, **floats)}
    elif name == "input_values":
        inputs = {name: torch.randn(case.batch, case.length or 160_000, **floats)}
    else:
        raise UnavailableError(f"attn8 cannot make up the model's {name}")
    if config.is_encoder_decoder and not case.generate:
        inputs["decoder_input_ids"] = torch.zeros(
            case.batch, 1, dtype=torch.long, device=model.device
        )
    return inputs
