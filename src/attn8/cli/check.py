from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

from attn8.cli.options import (
    Batch,
    Convolutions,
    Device,
    Dtype,
    Length,
    ModelOption,
    Steps,
    Threads,
    model_and_rest,
)
from attn8.cli.outputs import refuse_overwriting

_PAGE = Path("attn8-check.html")


def check(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL [INPUT]...",
            help="A hub name or a folder; then files, folders, or texts in quotes.",
        ),
    ] = None,
    model: ModelOption = None,
    length: Length = None,
    batch: Batch = 1,
    lines: Annotated[
        bool | None, Option(help="Whether a file has a text on each line, or is one text.")
    ] = None,
    generate: Annotated[
        int | None, Option(min=0, max=2**16, help="Tokens, by default 32; 0 for one forward pass.")
    ] = None,
    steps: Steps = None,
    precision: str | None = None,
    linear: Annotated[bool, Option("--linear")] = False,
    convolutions: Convolutions = False,
    bits: Annotated[int | None, Option(help="Try converting to 8 or 4 bits.")] = None,
    tolerance: float | None = None,
    plan: str | None = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    threads: Threads = None,
    out: Annotated[Path, Option(help="The page to write.")] = _PAGE,
) -> None:
    """Say whether attn8 helps a transformers model or a diffusers pipeline on your inputs."""
    from attn8.lab.advice.check import check as check_job
    from attn8.lab.measure.arms import DTYPES, known_name, usable_device
    from attn8.lab.measure.report import check_format, write_report
    from attn8.lab.quality.check_page import page_of
    from attn8.lab.quality.workloads import Workload

    name, inputs = model_and_rest(model, arguments or [])
    check_format(out)
    refuse_overwriting([out], [name, plan, *inputs], is_default=out == _PAGE)
    usable_device(device)
    if threads:
        torch.set_num_threads(threads)
    dtype = known_name("dtype", dtype, DTYPES)
    work = Workload(name, inputs, dtype, device, batch, length, lines, generate, steps)
    options: dict[str, Any] = {"precision": precision and precision.lower(), "plan": plan}
    options |= {"linear": linear or None, "tolerance": tolerance, "bits": bits}
    options["convolutions"] = convolutions or None
    found = check_job(*work.job(), **{key: x for key, x in options.items() if x is not None})
    found._notes += work.notes
    print(found)
    write_report(page_of(name, found), out)
    print(f"Saved {out}")
