"""The Q, K and V that a model gives one of its layers."""

import torch
import transformers

from attn8.dispatch.caller import Caller
from attn8.hosts.switch import observed
from attn8.intercept.handler import Observer
from attn8.lab.measure.models import load_model
from attn8.lab.measure.samples import sample_inputs
from attn8.spec.problem import Problem


class _FoundError(Exception):
    """Ends the forward pass, of which nothing more is needed, and carries the call."""


class _Catcher(Observer):
    follows_written_out = False

    def __init__(self, wanted: int) -> None:
        super().__init__(Caller())
        self.wanted, self.passed = wanted, 0

    def run(self, problem: Problem) -> None:
        if self.passed == self.wanted:
            raise _FoundError(problem)
        self.passed += 1
        self.caller.count(None)


def call_of_layer(name: str, layer: int | None, length: int | None) -> Problem:
    """A model's attention call with that number, or else its middle one, on a sample input."""
    model = load_model(transformers.AutoModel, name, "float32", "cpu")
    inputs = sample_inputs(model, name, None, length)
    if layer is None:
        layer = getattr(model.config, "num_hidden_layers", 0) // 2
    catcher = _Catcher(layer)
    try:
        with observed(model, lambda _: catcher), torch.no_grad():
            model(**inputs)
    except _FoundError as found:
        return found.args[0]  # type: ignore[no-any-return]
    raise ValueError(f"there is no layer {layer}: the model makes {catcher.passed} attention calls")
