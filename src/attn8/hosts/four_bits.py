"""Takes a converted model from 8 bits to 4, and tells the user what that has cost."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attn8.calibration.layers import SHARE_IN_8_BITS, Layer, calibrate
from attn8.calibration.replay import Replay, blocks_of
from attn8.calibration.text import OwnText, is_a_language_model
from attn8.dispatch.caller import Notices
from attn8.drift.compare import drifts
from attn8.drift.outputs import snapshot
from attn8.hosts.calibrate import bound
from attn8.hosts.convert import weight_forms
from attn8.hosts.install import install
from attn8.hosts.modules import named_modules, roots
from attn8.hosts.patch import Installation
from attn8.hosts.policy import Policy
from attn8.spec.weight_format import Form
from attn8.weights.coded import CodedWeight

Example = Callable[..., Any]
Advance = Callable[[], None]

_UNCALIBRATED = (
    "attn8 had no example to calibrate 4 bits on, so each layer's weights are off by {:.1%}, where "
    "8 bits leave under 1%. Pass example=lambda model: ... to attn8.convert, with your job in it"
)


def to_four_bits(model: Any, policy: Policy, example: Example | None) -> None:
    """Installs the policy for its own runs. An interrupted call leaves a right model."""
    every = _layers(model, policy)
    layers = [x for x in every if x.weight.bits == 8 and x.weight.history.floats is None]
    allowance = SHARE_IN_8_BITS * _count(every)
    if _count(layers) <= allowance:
        return
    install(model, Installation(replace(policy, strict=False), Notices()))
    is_own_text = example is None and is_a_language_model(inner := roots(model).get(""))
    steps = len(layers) + OwnText.STEPS * is_own_text
    with _for_inference(model), _progress(steps) as (advance, tell):
        if is_own_text:
            cost = _on_own_text(inner, layers, allowance, advance)
        elif example is not None:
            cost = _on_example(bound(example, model), layers, allowance, advance)
        else:
            cost = _uncalibrated(layers, advance)
        bits = 8 * sum(len(x.weight.codes) for x in every) / _count(every)
        tell(f"attn8: {bits:.2f} bits for each weight of the linear layers; {cost}")


def _layers(model: Any, policy: Policy) -> list[Layer]:
    """A vocabulary keeps 8 bits: it decides close choices, and a lookup reads little.

    So does a convolution, whose time is arithmetic.
    """
    modules, found, tables = dict(named_modules(model)), dict[int, Layer](), set()
    for path, form in weight_forms(model, policy).items():
        name, _, key = path.rpartition(".")
        if type(weight := getattr(modules[name], key)) is CodedWeight and isinstance(form, Form):
            found.setdefault(id(weight), Layer([])).places.append((modules[name], key))
            if form.centred or form.filters or isinstance(modules[name], nn.Embedding):
                tables.add(id(weight))
    return [layer for key, layer in found.items() if key not in tables]


def _count(layers: list[Layer]) -> int:
    return sum(x.weight.numel() for x in layers)


def _on_own_text(model: Any, layers: list[Layer], allowance: float, advance: Advance) -> str:
    text = OwnText(model, advance)
    importances = text.importances([x.places[0][0] for x in layers])
    for layer in layers:
        layer.importance = importances[layer.places[0][0]]
    blocks = blocks_of(model, functools.partial(text.logits, text.batches[0][:1]))
    runs = [Replay(blocks, functools.partial(text.logits, ids)) for ids in text.batches]
    calibrate(layers, runs, True, allowance, advance)
    return f"a KL of {text.divergence():.3f} from the 8-bit model, on other text of its own"


def _on_example(
    example: Callable[[], Any], layers: list[Layer], allowance: float, advance: Advance
) -> str:
    devices = {x.weight.device for x in layers if not x.weight.is_cpu}

    def run() -> Any:
        with torch.random.fork_rng(devices):
            torch.manual_seed(0)
            return snapshot(example())

    wanted = run()
    calibrate(layers, [lambda _: run()], False, allowance, advance)
    if all(x.weight.bits == 8 for x in layers):
        raise ValueError("the example has run too few of this model's layers to calibrate them")
    if not (moved := drifts(run(), wanted)):
        return "the example returns nothing to compare"
    return f"a drift of {max(moved.values()):.1%} from the 8-bit model, on the example itself"


def _uncalibrated(layers: list[Layer], advance: Advance) -> str:
    shares = []
    for layer in layers:
        codes, error, size = layer.round_with([None] * max(1, layer.weight.form.experts))
        layer.take(codes)
        shares.append(error / (size or 1))
        advance()
    warnings.warn(_UNCALIBRATED.format(math.sqrt(sum(shares) / len(shares))), stacklevel=5)
    return "not calibrated"


@contextmanager
def _for_inference(model: Any) -> Iterator[None]:
    modules = [x for _, x in named_modules(model)]

    def weights() -> list[Tensor]:
        return [x for module in modules for x in module.parameters(recurse=False)]

    modes, trains = [x.training for x in modules], [x.requires_grad for x in weights()]
    with ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings()):
            stack.enter_context(context)
        stack.enter_context(torch.autocast("cpu", enabled=False))
        warnings.filterwarnings("ignore", "attn8 is idle")
        try:
            for module in modules:
                module.training = False
                for x in module.parameters(recurse=False):
                    x.requires_grad = False
            yield
        finally:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
            for weight, does in zip(weights(), trains, strict=True):
                with torch.inference_mode(weight.is_inference()):
                    weight.requires_grad = does


@contextmanager
def _progress(steps: int) -> Iterator[tuple[Advance, Callable[[str], None]]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    is_shown = console.is_terminal or console.is_jupyter
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not is_shown
    ) as bars:
        bar = bars.add_task("Converting to 4 bits", total=steps)
        yield functools.partial(bars.advance, bar), console.print
