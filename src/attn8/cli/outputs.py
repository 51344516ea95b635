"""Keeps a command from writing over what it reads."""

from collections.abc import Iterable
from pathlib import Path

from attn8.lab.measure.own_files import is_a_report
from attn8.spec.files import PathLike


def refuse_overwriting(
    outputs: Iterable[Path | None], inputs: Iterable[PathLike | None], is_default: bool = False
) -> None:
    """An input is a file or a folder, however it is spelled or linked. Other names are ignored.

    A file in an input folder is no input if it is a report of attn8's, or has the default name.
    """
    existing = [out for out in outputs if out is not None and out.is_file()]
    for given in filter(None, inputs):
        path = Path(given)
        try:
            files = path.rglob("*") if path.is_dir() and existing and not is_default else [path]
            files = [x for x in files if x.is_file()]
            lost = [out for x in files for out in existing if x.samefile(out)]
            lost = [out for out in lost if not (path.is_dir() and is_a_report(out))]
        except OSError:  # A text in quotes may be too long for a name.
            continue
        if lost:
            raise ValueError(f"{lost[0]} is an input ({given}); write to a new file")
