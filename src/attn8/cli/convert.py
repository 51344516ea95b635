from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from attn8.cli.options import MODEL_HELP


def convert(
    name: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    out: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    skip: Annotated[
        list[str] | None, Option(help="A glob of module names that stay float. May be repeated.")
    ] = None,
    precision: Annotated[str, Option(help="That of attention.")] = "auto",
) -> None:
    """Store a transformers or diffusers model in 8 bits."""
    from rich.filesize import decimal

    from attn8.checkpoints.converting import convert_checkpoint

    before, after = convert_checkpoint(name, out, skip or [], precision.lower())
    print(f"Weights: {decimal(before)} before, {decimal(after)} after ({after / before:.0%})")
    print(f"Saved {out}")
