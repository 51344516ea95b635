from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from attn8.cli.bench import Dtype
from attn8.cli.outputs import refuse_overwriting

_PAGE = Path("attn8-check.html")


def check(
    name: Annotated[str, Argument(metavar="MODEL", help="A hub name or a folder.")],
    inputs: Annotated[
        list[str] | None,
        Argument(metavar="[INPUT]...", help="Files or folders, or texts in quotes."),
    ] = None,
    length: Annotated[
        int | None, Option(min=2, max=2**20, help="The most tokens, or pixels a side.")
    ] = None,
    precision: str | None = None,
    linear: Annotated[bool, Option("--linear")] = False,
    tolerance: float | None = None,
    plan: str | None = None,
    dtype: Dtype = "float32",
    device: str = "cpu",
    out: Annotated[Path, Option(help="The page to write.")] = _PAGE,
) -> None:
    """Say whether attn8 helps a transformers model on your texts, images or sound."""
    from attn8.advice.check import check as check_job
    from attn8.measure.arms import DTYPES, known_name, usable_device
    from attn8.measure.report import check_format, write_report
    from attn8.quality.checking import load_job, page_of

    check_format(out)
    refuse_overwriting([out], [name, plan, *(inputs or [])], is_default=out == _PAGE)
    usable_device(device)
    job = load_job(name, inputs or [], length, known_name("dtype", dtype, DTYPES), device)
    options: dict[str, Any] = {"precision": precision and precision.lower(), "plan": plan}
    options |= {"linear": linear or None, "tolerance": tolerance}
    found = check_job(job.model, job.run, **{k: x for k, x in options.items() if x is not None})
    found._notes += job.notes
    print(found)
    write_report(page_of(name, found), out)
    print(f"Saved {out}")
