from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from attn8.checkpoints.hub import ModelUnavailableError
from attn8.cli.outputs import refuse_overwriting
from attn8.dispatch.attention import attention
from attn8.dispatch.record import Calls, record
from attn8.numerics.metrics import relative_error
from attn8.timing import alternate, speedup


def demo(
    image: Annotated[Path | None, typer.Option(help="Your own photograph.")] = None,
    size: Annotated[
        int,
        typer.Option(
            "--length", "--size", min=56, max=2016, help="Side in pixels, a multiple of 14."
        ),
    ] = 896,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="Timed runs of each.")] = 3,
    out: Annotated[Path, typer.Option(help="Where to save the PNG.")] = Path("attn8-demo.png"),
) -> None:
    """Run DINOv2 on a photograph with and without attn8."""
    if size % 14:
        raise ValueError(f"{size} is no multiple of the 14-pixel patch; try {size - size % 14}")
    if out.is_dir():
        raise ValueError(f"--out {out} is a folder; name a new PNG file")
    refuse_overwriting([out], [image])
    try:
        from attn8.lab.measure.samples import load_photograph
        from attn8.lab.quality import demo as dinov2

        photograph = load_photograph(image, size)
        print(f"Loading {dinov2.MODEL} ...")
        model = dinov2.load_dinov2()
    except ModuleNotFoundError as error:
        return _compare_kernels(
            f"{error.name} is missing; it comes with attn8's eval extra", rounds
        )
    except ModelUnavailableError as error:
        return _compare_kernels(str(error), rounds)

    with Progress(transient=True) as progress:
        task = progress.add_task("PyTorch and attn8 in turn", total=2 * rounds)
        found = dinov2.compare(model, photograph, rounds, partial(progress.advance, task))
    want, got = found.features["pytorch"], found.features["attn8"]
    print(f"{size} x {size} px, {len(want)} tokens, float32, {torch.get_num_threads()} threads")
    _print_times({"attention": found.attention_seconds, "whole model": found.model_seconds})
    cosines = torch.cosine_similarity(got, want, dim=-1)
    print(
        f"Embedding cosine: {cosines[0]:.5f} "
        f"(patches: mean {cosines[1:].mean():.5f}, worst {cosines[1:].min():.5f})"
    )
    _print_kernels(found.calls)
    dinov2.save_feature_maps(photograph, found.features, out)
    print(f"Patch features, side by side: {out}")


def _compare_kernels(reason: str, rounds: int) -> None:
    print(f"No model: {reason}\nComparing kernels on generated tensors instead (6 x 4,096 x 64).")
    q, k, v = torch.randn(3, 1, 6, 4096, 64, generator=torch.Generator().manual_seed(0)).unbind()
    arms = {
        "pytorch": partial(torch.nn.functional.scaled_dot_product_attention, q, k, v),
        "attn8": partial(attention, q, k, v),
    }
    with record() as calls:
        error = relative_error(arms["attn8"](), arms["pytorch"]())
    _print_times({"attention": alternate(arms, rounds)})
    print(f"Relative error: {error:.2%}")
    _print_kernels(calls)


def _print_times(stages: dict[str, dict[str, list[float]]]) -> None:
    table = Table("", "PyTorch", "attn8", "speed-up")
    for stage, seconds in stages.items():
        exact, fast = seconds["pytorch"], seconds["attn8"]
        usual, ratio = median(exact), speedup(exact, fast)
        table.add_row(stage, f"{usual:.4g} s", f"{usual / ratio:.4g} s", f"{ratio:.2f}x")
    Console().print(table)


def _print_kernels(calls: Calls) -> None:
    ran = Counter(call.kernel or f"torch ({call.fallback})" for call in calls)
    for kernel, count in ran.items():
        print(f"Kernel: {kernel} in {count} of {len(calls)} calls")
