"""Reading and writing the files that users keep."""

import functools
import io
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]

_DEEPEST = 32


class UnreadableError(ValueError):
    """An input file that is named and skipped."""


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Leaves either the old file or the whole new one, whatever interrupts it."""
    if isinstance(content, str):  # A file name that is not UTF-8 has characters without a code.
        content = content.encode(errors="backslashreplace")
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read_text(path: PathLike) -> str:
    """UTF-8 or UTF-16, with any line endings."""
    raw = Path(path).read_bytes()
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is binary, not text")
    return text


def parse_shallow(parse: Callable[[str], Any], text: str) -> Any:
    """Refuses nesting that would overflow the stack, in the parser or in any later walk."""
    try:
        level = [document := parse(text)]
        for _ in range(_DEEPEST):
            nests = [x for x in level if isinstance(x, dict | list)]
            level = [item for x in nests for item in (x.values() if isinstance(x, dict) else x)]
        if not level:
            return document
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {_DEEPEST} levels deep")


def parse_json(text: str) -> Any:
    return parse_shallow(functools.partial(json.loads, object_pairs_hook=_without_repeats), text)


def read_versioned_json(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """A document whose "format" is `kind`, of this version or an earlier one."""
    try:
        document = parse_json(read_text(path))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != kind:
        raise ValueError(f'{path} is not an {kind} file: it lacks "format": "{kind}"')
    found = document.get("version")
    if type(found) is not int or found < 1:
        raise ValueError(f"{path} has version {found!r}; it must be an integer such as {version}")
    if found > version:
        raise ValueError(
            f"{path} has version {found!r}, and this attn8 reads up to version {version}; "
            "upgrade attn8"
        )
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} appears twice")
        table[key] = value
    return table
