"""A language model's own text, how much each layer matters on it, and a test on more."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

_SEED, _BATCH = 0, 8
_TOKENS, _BATCHES = 192, 18
_BATCHES_WITH_GRADIENTS = 2
_FIRST_TOKENS = 2  # Their gradients would drown all the others, and long texts have few of them.
_TESTED_TOKENS = 32  # Of each text that is held out.


def is_a_language_model(model: Any) -> bool:
    """A causal one of transformers."""
    can_generate = isinstance(model, nn.Module) and getattr(model, "can_generate", bool)()
    return bool(
        can_generate
        and model.main_input_name == "input_ids"
        and not model.config.is_encoder_decoder
    )


class OwnText:
    """It is sampled from the model, after a first token that is drawn evenly."""

    STEPS = _BATCHES + 1 + _BATCHES_WITH_GRADIENTS  # Each calls `advance` once.

    def __init__(self, model: Any, advance: Callable[[], None]) -> None:
        self._model, self._advance = model, advance
        generator = torch.Generator().manual_seed(_SEED)
        # Only some tokenizers put a mark before a text.
        texts = (self._sampled(generator, number % 2 == 0) for number in range(_BATCHES + 1))
        *self.batches, self._held_out = texts
        self._wanted = [*self._tested()]

    def _sampled(self, generator: torch.Generator, has_start: bool) -> Tensor:
        model = self._model

        def choose(_: Tensor, scores: Tensor) -> Tensor:
            sums = scores.softmax(1).cumsum_(1)
            draws = torch.rand(len(sums), 1, generator=generator, device="cpu").to(sums)
            tokens = torch.searchsorted(sums, draws * sums[:, -1:]).clamp_max_(sums.shape[1] - 1)
            return sums.zero_().scatter_(1, tokens, 1)

        config, settings = model.config.get_text_config(), model.generation_config
        ids = torch.randint(config.vocab_size, (_BATCH, 1), generator=generator, device="cpu")
        if settings.bos_token_id is not None and has_start:
            ids = torch.cat([torch.full_like(ids, settings.bos_token_id), ids], 1)
        length = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
        new, ids = length - ids.shape[1], ids.to(model.device)
        text: Tensor = model.generate(
            ids, attention_mask=torch.ones_like(ids), min_new_tokens=new, max_new_tokens=new,
            do_sample=False, num_beams=1, num_return_sequences=1, repetition_penalty=1.0,
            return_dict_in_generate=False, stop_strings=None, pad_token_id=0,
            logits_processor=[choose],
        )  # fmt: skip
        self._advance()
        return text

    def logits(self, ids: Tensor) -> Tensor:
        takes = inspect.signature(self._model.forward).parameters
        return self._model(ids, **{"use_cache": False} if "use_cache" in takes else {}).logits  # type: ignore[no-any-return]

    def _tested(self) -> Iterator[Tensor]:
        for ids in self._held_out.split(1):
            yield self.logits(ids)[0, 2 :: max(1, ids.shape[1] // _TESTED_TOKENS)].half()

    def divergence(self) -> float:
        """The KL from the model as it was, on text that is not among the batches."""
        pairs = zip(self._wanted, self._tested(), strict=True)
        logs = ([x.float().log_softmax(1) for x in pair] for pair in pairs)
        return float(
            torch.cat([(want.exp() * (want - got)).nansum(1) for want, got in logs]).mean()
        )

    def importances(self, layers: list[nn.Module]) -> dict[nn.Module, float]:
        """For each layer, the KL that a squared error of its outputs adds, over all the batches.

        The text is the model's own, so that follows from the mean square of the loss's gradient.
        """
        found, starts = dict.fromkeys(layers, 0.0), list[Tensor]()
        if any(x.is_inference() for x in self._model.parameters()):
            return found  # Autograd refuses them.

        def keep(layer: nn.Module, gradient: Tensor) -> None:
            rows = gradient.reshape(-1, gradient.shape[-1])[_FIRST_TOKENS:].float()
            found[layer] += float(rows.square().mean().nan_to_num(0, 0))

        def watch(layer: nn.Module, _: Any, out: Any) -> None:
            if isinstance(out, Tensor) and out.requires_grad:
                out.register_hook(functools.partial(keep, layer))

        def start(_: Any, __: Any, out: Tensor) -> Tensor:
            starts.append(out.detach().requires_grad_())
            return starts[-1].clone()

        with ExitStack() as hooks, torch.enable_grad():
            hooks.enter_context(self._model.get_input_embeddings().register_forward_hook(start))
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(watch))
            for batch in self.batches[:_BATCHES_WITH_GRADIENTS]:
                for ids in batch.split(1):
                    logits = self.logits(ids)[0, :-1].float()
                    loss = nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum")
                    torch.autograd.grad(loss, starts, allow_unused=True)
                    starts.clear()
                self._advance()
        texts = sum(map(len, self.batches[:_BATCHES_WITH_GRADIENTS]))
        tokens = sum(x.numel() for x in self.batches)
        return {layer: x / (2 * texts * tokens) for layer, x in found.items()}
