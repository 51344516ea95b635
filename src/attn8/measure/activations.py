"""The Q, K and V that a model gives one of its layers."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from attn8.dispatch.caller import Caller, Notices
from attn8.hosts.cover import covered
from attn8.intercept.site import Site
from attn8.measure.models import load_model
from attn8.measure.samples import sample_inputs
from attn8.spec.problem import Problem


class _FoundError(Exception):
    """Ends the forward pass, of which nothing more is needed, and carries the call."""


@dataclass(eq=False, kw_only=True)
class _Catcher(Site):
    wanted: int
    passed: int = 0
    takes_written_out = False

    def passes(self, query: Any, key: Any, value: Any) -> bool:
        return False

    def run(self, problem: Problem) -> None:
        if self.passed == self.wanted:
            raise _FoundError(problem)
        self.passed += 1


def call_of_layer(name: str, layer: int | None, length: int | None) -> Problem:
    """A model's attention call with that number, or else its middle one, on a sample input."""
    model = load_model(transformers.AutoModel, name, "float32", "cpu")
    inputs = sample_inputs(model, name, None, length)
    if layer is None:
        layer = getattr(model.config, "num_hidden_layers", 0) // 2
    site = _Catcher(caller=Caller(None, Notices(met_attention=True)), wanted=layer)
    try:
        with covered(model, lambda _: site), torch.no_grad():
            model(**inputs)
    except _FoundError as found:
        return found.args[0]  # type: ignore[no-any-return]
    raise ValueError(f"there is no layer {layer}: the model makes {site.passed} attention calls")
