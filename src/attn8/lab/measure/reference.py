"""How close a whole model, in attn8 or in another runtime, stays to the float one."""

from typing import Any

import torch
from torch import Tensor

_SUPPRESSED = -1e4


class Follower:
    """Makes every run write the tokens of the first, as one close choice changes the rest."""

    def __init__(self) -> None:
        self.prompt: Tensor | None = None
        self.tokens: list[Tensor] = []
        self.scores: list[Tensor] = []

    def __call__(self, so_far: Tensor, scores: Tensor) -> Tensor:
        if (step := len(self.scores)) == len(self.tokens):
            self.tokens.append(scores.argmax(-1, keepdim=True))
        self.prompt = self.prompt if step else so_far
        self.scores.append(scores)
        return torch.full_like(scores, -torch.inf).scatter_(-1, self.tokens[step], 0)


def generate(model: Any, inputs: dict[str, Any], count: int, beams: int = 1, **more: Any) -> Any:
    """Exactly so many tokens."""
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return model.generate(**inputs, **lengths, do_sample=False, num_beams=beams, **more)


class Reference:
    """The float model's output, or its scores for `count` greedy tokens."""

    def __init__(self, model: Any, inputs: dict[str, Any], count: int) -> None:
        self._inputs, self.count, self.follower = inputs, count, Follower()
        self._wanted = self._outputs(model)

    def _outputs(self, model: Any) -> Tensor:
        own, is_torchs = self.follower, isinstance(model, torch.nn.Module)
        if not self.count:
            whole = None if is_torchs else getattr(model, "hidden_states", None)
            return (whole(**self._inputs) if whole else model(**self._inputs)[0]).float()  # type: ignore[no-any-return]
        if not is_torchs:
            return model.scores(own.prompt, torch.cat(own.tokens, 1).T, **self._inputs)  # type: ignore[no-any-return]
        own.scores.clear()
        generate(model, self._inputs, self.count, logits_processor=[own])
        return torch.cat(own.scores).float()

    def closeness(self, model: Any) -> dict[str, float]:
        """The mean cosine of the last layer's tokens, or the mean KL on the reference's."""
        got, want = self._outputs(model), self._wanted
        if not self.count:
            return {"cosine": float(torch.cosine_similarity(got, want, dim=-1).mean())}
        is_suppressed = want <= _SUPPRESSED  # Another runtime has not done that.
        got, want = (x.masked_fill(is_suppressed, _SUPPRESSED).log_softmax(-1) for x in (got, want))
        return {"KL": float((want.exp() * (want - got)).sum(-1).mean())}
