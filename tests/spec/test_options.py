from dataclasses import dataclass, fields

import pytest
import torch

from attn8.backends import tuning
from attn8.dispatch.decide import decide
from attn8.numerics.exact import exact
from attn8.spec import problem as module
from attn8.spec.describe import describe
from attn8.spec.options import declared_in, option
from oracle import inputs


@dataclass(slots=True)
class WithSlopes(module.Problem):
    slopes: torch.Tensor | None = option("Tensor?", in_sdpa=False)


@pytest.fixture
def problem(monkeypatch):
    monkeypatch.setattr(module, "OPTIONS", declared_in(WithSlopes))
    plain = describe(*inputs(1024, 1024))[0]
    return WithSlopes(*(getattr(plain, x.name) for x in fields(plain)), slopes=torch.ones(2))


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_every_backend_refuses_a_new_option(problem, backend, monkeypatch):
    monkeypatch.setattr("attn8.backends.triton.backend.TritonBackend.unavailable", lambda *_: None)
    with pytest.raises(ValueError, match="no support for slopes"):
        decide(problem, backend)


def test_exact_attention_refuses_a_new_option(problem):
    assert decide(problem, None).backend is None
    with pytest.raises((ValueError, NotImplementedError), match="no support for slopes"):
        exact(problem)


def test_gradients_and_tuning_follow_from_the_declaration(problem):
    assert (problem.needs_gradients, tuning.shape_class(problem)) == (False, None)
    problem.slopes.requires_grad_()
    assert problem.needs_gradients
    problem.slopes = None
    assert tuning.shape_class(problem)
