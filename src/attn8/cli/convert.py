from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from attn8.cli.options import MODEL_HELP, Convolutions


def convert(
    name: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    out: Annotated[Path, Argument(metavar="OUT", help="A new or empty folder.")],
    skip: Annotated[
        list[str] | None, Option(help="A glob of module names that stay float. May be repeated.")
    ] = None,
    precision: Annotated[str | None, Option(help="That of attention.", show_default="auto")] = None,
    bits: Annotated[
        int | None,
        Option(help="8, or 4, for which a language model calibrates itself.", show_default="8"),
    ] = None,
    convolutions: Convolutions = False,
) -> None:
    """Store a transformers or diffusers model in 8 or 4 bits, or rewrite an older one."""
    from rich.filesize import decimal

    from attn8.checkpoints.converting import convert_checkpoint

    given = {"skip": skip or None, "precision": precision and precision.lower(), "bits": bits}
    given["convolutions"] = convolutions or None
    before, after = convert_checkpoint(name, out, {k: x for k, x in given.items() if x is not None})
    print(f"Weights: {decimal(before)} before, {decimal(after)} after ({after / before:.0%})")
    print(f"Saved {out}")
