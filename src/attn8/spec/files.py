"""Reading and writing the files that users keep."""

import codecs
import json
import os
import uuid
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Leaves either the old file or the whole new one, whatever interrupts it."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read_text(path: PathLike) -> str:
    """UTF-8, or UTF-16 with its byte order mark, with any line endings."""
    raw = Path(path).read_bytes()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_versioned_json(path: PathLike, kind: str, version: int) -> dict[str, Any]:
    """A document whose "format" is `kind`, of this version or an earlier one."""
    try:
        document = json.loads(read_text(path), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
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
