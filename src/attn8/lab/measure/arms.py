"""The ways to run attention that every command compares, under the same names."""

import difflib
import functools
import re
from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch

from attn8.backends.cpu import NO_KERNELS
from attn8.dispatch.caller import Caller
from attn8.dispatch.record import BY_CHOICE, Call
from attn8.hosts.apply import apply, convert_on_trial
from attn8.hosts.classify import LINEAR as LINEAR_KIND
from attn8.hosts.modules import named_modules
from attn8.hosts.patch import patch_of
from attn8.hosts.switch import install_observers
from attn8.intercept.handler import Observer
from attn8.lab.measure.peers import ANYWHERE, ON_GPUS, Attention, Inputs, UnavailableError
from attn8.lab.measure.runtimes import RUNTIMES
from attn8.spec.checks import checked_tolerance
from attn8.spec.weight_format import Form
from attn8.weights.layers import is_transposed
from attn8.weights.mirror import Mirror

PRECISIONS = ("auto", "int8", "int16", "fp8")
LINEAR = "linear"  # auto, with linear=True.
CONVERT = "convert"
CONVOLUTIONS = "convolutions"  # convert, with convolutions=True.
ONNX_INT8, OPENVINO_INT8 = "onnxruntime_int8", "openvino_int8"
LLAMA_CPP, CTRANSLATE2 = "llama_cpp_q8", "ctranslate2_int8"
MODEL_RUNTIMES = (ONNX_INT8, OPENVINO_INT8, LLAMA_CPP, CTRANSLATE2)
OWN = (*PRECISIONS, LINEAR, CONVERT, CONVOLUTIONS)
CACHES = {"cache8": 8, "cache4": 4}  # An Attn8Cache of those bits, in an otherwise plain model.
FOR_MODELS = (*OWN, *ANYWHERE, *ON_GPUS)
FOR_KERNELS = (*PRECISIONS, *ANYWHERE, *ON_GPUS, *RUNTIMES)
FOR_BENCHMARKS = (*FOR_KERNELS, LINEAR, CONVERT, CONVOLUTIONS, *MODEL_RUNTIMES)
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def check_name(what: str, name: object, known: Iterable[str]) -> None:
    known = list(known)
    if name not in known:
        close = difflib.get_close_matches(str(name), known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
        raise ValueError(f"unknown {what} {name!r}; {hint}")


def known_name(what: str, name: str, known: Iterable[str]) -> str:
    """As it is spelled here, from any letter case."""
    check_name(what, name.lower(), known)
    return name.lower()


def own_options(arm: str) -> dict[str, Any] | None:
    """The options of `apply` that one of attn8's arms stands for. None for any other arm."""
    if arm == CONVOLUTIONS:
        return {"linear": True, "convolutions": True}
    if arm in OWN:
        return {"linear": True} if arm in (LINEAR, CONVERT) else {"precision": arm}
    parts = re.fullmatch(r"(linear\+)?tolerance=(.*)", arm)
    if parts is None:
        return None
    try:
        tolerance = checked_tolerance(float(parts[2]))
    except ValueError as error:
        raise ValueError(f"the arm {arm!r} needs a number as in tolerance=0.03: {error}") from None
    return {"tolerance": tolerance} | ({"linear": True} if parts[1] else {})


def known_arm(given: str, known: Iterable[str]) -> str:
    if own_options(arm := given.lower()) is None:
        check_name("arm", arm, (*known, "tolerance=0.03"))
    return arm


def spelled_here(arm: str) -> str:
    """In lower case, apart from an interpreter's path."""
    name, at, python = arm.partition("@")
    return name.lower() + at + python


def with_tolerance(tests: list[str], tolerance: float | None) -> list[str]:
    """What --tolerance means: one more arm, and another if linear is among them."""
    tests = [spelled_here(arm) for arm in tests]
    if checked_tolerance(tolerance) is None:
        return tests
    arm = f"tolerance={tolerance:g}"
    return [*tests, arm, *[f"{LINEAR}+{arm}"] * (LINEAR in tests)]


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"unknown device {name!r}; use cpu, cuda or cuda:N") from None
    if device.type != "cpu" and (
        device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count()
    ):
        raise UnavailableError(f"there is no device {name}")
    return device


def peer(name: str, device: torch.device) -> Attention:
    if name in ON_GPUS and device.type != "cuda":
        raise UnavailableError("it needs a GPU")
    return (ANYWHERE | ON_GPUS)[name]


class _PeerHandler(Observer):
    """Sends a module's attention to another library."""

    follows_written_out = False

    def __init__(self, attention: Attention, caller: Caller) -> None:
        super().__init__(caller)
        self.attention = attention

    def attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        **options: Any,
    ) -> Any:
        if options or dropout_p or query.ndim != 4:
            raise UnavailableError("the model's attention has options that this arm lacks")
        if not torch.compiler.is_compiling():
            self.caller.count(None)
        return self.attention(Inputs(query, key, value, attn_mask, is_causal, scale))


def run_as(model: Any, name: str, device: torch.device, **more: Any) -> None:
    """Runs the attention of a model or pipeline as this arm does. "sdpa" leaves it untouched."""
    if (options := own_options(name)) is not None:
        converts = name in (CONVERT, CONVOLUTIONS)
        (convert_on_trial if converts else apply)(model, **options, **more)
        if "linear" in options and not converts:
            _pack_ahead(model, device)
    elif name != "sdpa" and name not in CACHES:
        make = functools.partial(_PeerHandler, peer(name, device))
        install_observers(model, make, f"the arm {name}")


def _pack_ahead(model: Any, device: torch.device) -> None:
    """Packing happens once in a model's life, so it stays out of the timings."""
    if device.type != "cpu":
        return  # A GPU keeps no codes.
    if NO_KERNELS:
        raise UnavailableError(NO_KERNELS)
    for _, module in named_modules(model):
        if (patch := patch_of(module)) and patch.role.kind == LINEAR_KIND:
            weight: Any = module.weight
            Mirror.entry(weight, Form.of(weight, bool(is_transposed(module)), False), True)


def coverage(calls: list[Call]) -> dict[str, Any]:
    """How many calls really ran in low precision, and why the others did not."""
    reasons = Counter(call.fallback or BY_CHOICE for call in calls if call.backend == "torch")
    densities = [call.density for call in calls if call.estimated_error]
    return {
        "calls": len(calls),
        "low_precision": len(calls) - reasons.total(),
        "fallbacks": dict(reasons),
    } | ({"density": fmean(densities)} if densities else {})
