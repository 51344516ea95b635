"""Keeps a command from writing over what it reads."""

from collections.abc import Iterable
from pathlib import Path

from attn8.spec.files import PathLike


def refuse_overwriting(
    outputs: Iterable[Path | None], inputs: Iterable[PathLike | None], is_default: bool = False
) -> None:
    """An input is a file or a folder, however it is spelled or linked. Other names are ignored.

    What lies in an input folder under the command's default name is its own earlier output.
    """
    existing = [out for out in outputs if out is not None and out.is_file()]
    for given in filter(None, inputs):
        path = Path(given)
        try:
            files = path.rglob("*") if path.is_dir() and existing and not is_default else [path]
            lost = [out for x in files for out in existing if x.is_file() and x.samefile(out)]
        except OSError:  # A text in quotes may be too long for a name.
            continue
        if lost:
            raise ValueError(f"{lost[0]} is an input ({given}); write to a new file")
