from typing import Annotated

import torch
from rich.progress import track
from typer import Option

from attn8.backends import tuning
from attn8.backends.cpu import leads
from attn8.backends.triton import verdict
from attn8.backends.triton.backend import why_unavailable
from attn8.backends.triton.tiles import kernel_name
from attn8.cli.options import Device, Dtype
from attn8.lab.measure.arms import PRECISIONS, known_name, usable_device

_USUAL_SHAPES = [f"1,12,{tokens},{tokens},64" for tokens in (128, 256, 512, 1024)]
_USUAL_PRESETS = ["vit", "dinov2", "flux", "llm-prefill"]


def tune(
    shape: Annotated[list[str] | None, Option(help="B,H,L,S,D. May be repeated.")] = None,
    preset: Annotated[list[str] | None, Option(help="As for bench kernel.")] = None,
    linear: Annotated[
        list[str] | None, Option(help="TOKENS,INPUTS,OUTPUTS of a layer on a GPU. May be repeated.")
    ] = None,
    precision: str = "auto",
    causal: Annotated[bool, Option("--causal")] = False,
    kv_heads: int | None = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
) -> None:
    """Measure tiles and work splits on this machine, and keep the clear winners."""
    from attn8.lab.bench.config import KernelCase, checked_config
    from attn8.lab.bench.tune import tune_case, tune_linear

    precision = known_name("precision", precision, PRECISIONS)
    layers = [_layer(each) for each in linear or []]
    if not (shape or preset or layers):
        shape, preset = _USUAL_SHAPES, _USUAL_PRESETS
    shared: dict[str, object] = {"dtype": dtype, "device": device}
    shared |= {"causal": True} if causal else {}
    shared |= {} if kv_heads is None else {"kv_heads": kv_heads}
    tables = [{"shape": each} for each in shape or []] + [{"preset": each} for each in preset or []]
    config = {"kernel": [table | shared for table in tables]}
    cases = checked_config(config).cases() if tables else []
    for case in cases:
        assert isinstance(case, KernelCase)
        if reason := case.why_invalid() or (case.fp8_inputs and "8-bit inputs are not tuned"):
            raise ValueError(reason)

    where = usable_device(device)
    if layers and (obstacle := why_unavailable("linear", where)):
        raise ValueError(f"--linear tunes the GPU's kernels, and {obstacle}")
    floats = getattr(torch, known_name("dtype", dtype, ("float32", "bfloat16", "float16")))
    if where.type == "cpu":
        leads.forget()
    elif not why_unavailable("attention", where) or layers:
        verdict.forget_failures(where)
    for sizes in layers:
        found = tune_linear(*sizes, floats, where)
        path = tuning.save(where, kernel_name(where), found)
        for name, entry in found.items():
            print(f"{name.replace('torch.', '')}: {entry['over_exact']} over torch")
    for case in track(cases, "Tuning", transient=True):
        assert isinstance(case, KernelCase)
        kernel, name, entry = tune_case(case, precision, where)
        path = tuning.save(where, kernel, {name: entry})
        print(
            f"{case.label}: {entry.get('schedule', 'the default schedule')}, "
            f"{entry['over_exact']} over exact"
        )
    print(f"Saved {path}")


def _layer(text: str) -> tuple[int, int, int]:
    sizes = [int(x) if x.strip().isdecimal() else 0 for x in text.split(",")]
    if len(sizes) != 3 or not all(sizes):
        raise ValueError(f"--linear {text}; give TOKENS,INPUTS,OUTPUTS, as in 4096,3072,3072")
    return sizes[0], sizes[1], sizes[2]
