"""Compares each route into a model with the model's own attention."""

import inspect
import warnings
from contextlib import ExitStack
from unittest import mock

import torch

import attn8
import attn8.integrations.transformers
from architectures import tiny
from attn8.backends.cpu.backend import CpuBackend
from attn8.dispatch.decide import UNREMARKABLE, Decision
from attn8.numerics.metrics import relative_error

ROUTES = ("sdpa", "eager", "attn8")
# The int16 kernel's error is 0.03%. The mildest fault seen, a lost soft cap, costs several percent.
BOUND = 0.01
_LEFT = (torch.arange(tiny.TOKENS) >= torch.tensor([[0], [tiny.PADDING]])).long()


def always_int16():
    """The default path, with tiny calls sent to the kernel whose error can hide no fault."""
    patches = ExitStack()
    patches.enter_context(mock.patch.object(CpuBackend, "unprofitable", return_value=None))
    patches.enter_context(mock.patch.object(CpuBackend, "precision_for", return_value="int16"))
    patches.enter_context(mock.patch("attn8.dispatch.decide._FEWEST_SCORES", 0))
    return patches


def floats_for_the_kernel():
    return mock.patch.object(CpuBackend, "run", lambda _, problem: Decision().run(problem))


def uses_of(model, inputs):
    """Ways to call the model, each giving a list of tensors."""
    takes = inspect.signature(model.forward).parameters
    uses = {"plain": lambda m: tiny.floats(m(**_own(inputs)))}
    if "attention_mask" in takes and "input_ids" in inputs:
        for name, mask in {"left padding": _LEFT, "right padding": _LEFT.flip(1)}.items():
            uses[name] = lambda m, mask=mask: _unpadded(
                m(**_own(inputs), attention_mask=mask), mask
            )
    if "logits_to_keep" in takes:
        uses["logits_to_keep"] = lambda m: tiny.floats(m(**_own(inputs), logits_to_keep=3))
        kept = torch.tensor([5, 30])
        uses["chosen logits"] = lambda m: tiny.floats(m(**_own(inputs), logits_to_keep=kept))
    if model.can_generate():
        uses["generate"] = lambda m: generated(m, inputs_to_generate(model, inputs), 3)
    return uses


def inputs_to_generate(model, inputs):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    return inputs | {"attention_mask": _LEFT} if takes_mask and "input_ids" in inputs else inputs


def _own(inputs):
    """Some models write to their inputs."""
    return {name: x.clone() for name, x in inputs.items()}


def _unpadded(output, mask):
    return [x[mask > 0] if x.shape[:2] == mask.shape else x for x in tiny.floats(output)]


def generated(model, inputs, steps, **options):
    """The tokens are dictated, so that a near tie cannot send two runs apart."""
    out = model.generate(
        **_own(inputs), max_new_tokens=steps, do_sample=False, num_beams=1, pad_token_id=0,
        decoder_start_token_id=1, output_logits=True, return_dict_in_generate=True,
        prefix_allowed_tokens_fn=lambda _, so_far: [5 + len(so_far) % 20], **options,
    )  # fmt: skip
    return list(out.logits)


def run(use, model):
    torch.manual_seed(2)
    return [x.nan_to_num(posinf=0, neginf=0).flatten() for x in use(model)]


def error(got, want):
    assert [x.shape for x in got] == [x.shape for x in want]
    pairs = [(x, y) for x, y in zip(got, want, strict=True) if not torch.equal(x, y)]
    return max((relative_error(x, y) for x, y in pairs), default=0.0)


@torch.no_grad()
def verdict(kind, found, route):
    """Accelerated, partly, exact or refused, with the reasons. Raises if the model goes wrong."""
    name, changes, inputs = found
    try:
        model = tiny.build(kind, name, changes, None if route == "attn8" else route)
    except (ValueError, KeyError):
        return None
    uses, wanted = uses_of(model, inputs), {}
    for label, use in uses.items():
        try:
            wanted[label] = run(use, model)
        except Exception:
            continue  # The model fails so without attn8.
    if not wanted:
        return None
    with always_int16(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = (
                tiny.build(kind, name, changes, route) if route == "attn8" else attn8.apply(model)
            )
            errors = {label: error(run(uses[label], model), x) for label, x in wanted.items()}
            if max(errors.values()) > BOUND:
                # A few random models magnify any rounding. A fault of the route would remain.
                with floats_for_the_kernel():
                    errors = {y: error(run(uses[y], model), x) for y, x in wanted.items()}
        except (ValueError, RuntimeError) as refusal:
            if "attn8" not in str(refusal):
                raise
            return "refused", [str(refusal)]
    assert all(x <= BOUND for x in errors.values()), errors
    said = [str(x.message).partition(": ")[2] for x in caught if "attn8 is idle" in str(x.message)]
    stats = attn8.stats(model)
    assert {*stats.reasons} <= {*said, *UNREMARKABLE}, f"silent about {stats.reasons}"
    assert stats.low_precision or stats.exact or said, "silently idle"
    if not said:
        return "accelerated" if stats.low_precision else "exact", []
    return "partly" if stats.low_precision else "exact", sorted(set(said))
