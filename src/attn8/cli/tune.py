from typing import Annotated

from rich.progress import track
from typer import Option

from attn8.backends import tuning
from attn8.backends.cpu import leads
from attn8.cli.options import Device, Dtype
from attn8.lab.measure.arms import PRECISIONS, known_name, usable_device

_USUAL_SHAPES = [f"1,12,{tokens},{tokens},64" for tokens in (128, 256, 512, 1024)]
_USUAL_PRESETS = ["vit", "dinov2", "flux", "llm-prefill"]


def tune(
    shape: Annotated[list[str] | None, Option(help="B,H,L,S,D. May be repeated.")] = None,
    preset: Annotated[list[str] | None, Option(help="As for bench kernel.")] = None,
    precision: str = "auto",
    causal: Annotated[bool, Option("--causal")] = False,
    kv_heads: int | None = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
) -> None:
    """Measure tiles and work splits on this machine, and keep the clear winners."""
    from attn8.lab.bench.config import KernelCase, checked_config
    from attn8.lab.bench.tune import tune_case

    precision = known_name("precision", precision, PRECISIONS)
    if not shape and not preset:
        shape, preset = _USUAL_SHAPES, _USUAL_PRESETS
    shared: dict[str, object] = {"dtype": dtype, "device": device}
    shared |= {"causal": True} if causal else {}
    shared |= {} if kv_heads is None else {"kv_heads": kv_heads}
    tables = [{"shape": each} for each in shape or []] + [{"preset": each} for each in preset or []]
    cases = checked_config({"kernel": [table | shared for table in tables]}).cases()
    for case in cases:
        assert isinstance(case, KernelCase)
        if reason := case.why_invalid() or (case.fp8_inputs and "8-bit inputs are not tuned"):
            raise ValueError(reason)

    where = usable_device(device)
    if where.type == "cpu":
        leads.forget()
    for case in track(cases, "Tuning", transient=True):
        assert isinstance(case, KernelCase)
        kernel, name, entry = tune_case(case, precision, where)
        path = tuning.save(where, kernel, {name: entry})
        print(
            f"{case.label}: {entry.get('schedule', 'the default schedule')}, "
            f"{entry['over_exact']} over exact"
        )
    print(f"Saved {path}")
