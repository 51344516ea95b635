from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from attn8.cli.outputs import refuse_overwriting
from attn8.lab.measure.report import as_text, write_report
from attn8.lab.measure.results import load_result


def report(
    result: Path,
    out: Annotated[
        list[Path] | None, typer.Option(help="A .md, .csv or .html file. May be repeated.")
    ] = None,
) -> None:
    """Print a result, and write it as Markdown, CSV or a page."""
    refuse_overwriting(out or [], [result])
    loaded = load_result(result)
    with _blaming(result):
        if loaded["kind"] == "bench":
            from attn8.lab.bench import summary

            built = summary.report(loaded)
        else:
            from attn8.lab.quality.reports import report_of

            built = report_of(loaded, result.parent)
        print(as_text(built))
        for path in out or []:
            write_report(built, path)
            print(f"Saved {path}")


def compare(
    old: Path,
    new: Path,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 1.")
    ] = False,
    tolerance: Annotated[float, typer.Option(min=0, help="The slowdown to allow.")] = 0.03,
) -> None:
    """Compare two benchmark results."""
    from attn8.lab.bench.compare import compare as compare_results

    with _blaming(old, new):
        built, regressions = compare_results(load_result(old), load_result(new), tolerance)
    print(as_text(built))
    if regressions and fail_on_regression:
        raise typer.Exit(1)


@contextmanager
def _blaming(*paths: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{' or '.join(map(str, paths))} is damaged: {error!r}") from error
