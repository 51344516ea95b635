"""The attn8 command."""

import io
import sys

import typer

from attn8.cli import bench, check, convert, demo, evaluate, info, report, tune

app = typer.Typer(
    help="8-bit attention for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(check.check)
app.command()(convert.convert)
app.command()(info.info)
app.add_typer(bench.app, name="bench")
app.add_typer(evaluate.app, name="eval")
app.command()(tune.tune)
app.command()(report.report)
app.command()(report.compare)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Prompts need not fit the locale.
    try:
        app(prog_name="attn8")
    except (ValueError, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:
        print(f"error: {error.name} is missing; install attn8 with its eval extra", file=sys.stderr)
        sys.exit(2)
