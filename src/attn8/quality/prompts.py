"""Prompts from DrawBench, or from a file as people really save them."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any

from attn8.measure.hub import load_pretrained
from attn8.spec.files import read_text

_COLUMNS = ("prompt", "prompts", "caption", "text")
_END = "\ufdd0"  # A noncharacter: it ends the table, unless an open quote has swallowed it.


def load_prompts(source: str) -> list[str]:
    if source.lower() == "drawbench":
        from datasets import load_dataset

        return list(load_pretrained(load_dataset, "sayakpaul/drawbench", split="train")["Prompts"])
    path = Path(source)
    readers = {".txt": _from_lines, ".csv": _from_table, ".tsv": _from_table, ".jsonl": _from_json}
    if path.suffix.lower() not in readers:
        raise ValueError(f"--prompts {source} is neither drawbench nor a {', '.join(readers)} file")
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", read_text(path))  # As pasted from a chat or a page.
    try:
        prompts = [
            prompt.strip() for prompt in readers[path.suffix.lower()](text) if prompt.strip()
        ]
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not prompts:
        raise ValueError(f"{path} holds no prompt")
    return prompts


def _from_lines(text: str) -> list[str]:
    return text.split("\n")


def _prompt_column(names: list[str]) -> int | None:
    cleaned = [name.strip().strip('"').lower() for name in names]
    return next((cleaned.index(name) for name in _COLUMNS if name in cleaned), None)


def _from_table(text: str) -> list[str]:
    """The header may follow a title, and tells the delimiter."""
    lines = text.split("\n")
    headers = [
        (len(names), -number, delimiter, names)
        for number, line in enumerate(lines[:20])
        for delimiter in "|\t;,"
        if _prompt_column(names := next(csv.reader([line], delimiter=delimiter))) is not None
    ]
    if not headers:
        raise ValueError(
            f"no column is called {' or '.join(_COLUMNS)}; add a header, or save it as .txt"
        )
    # A title can be the word "Prompts" too, so the line with the most columns wins.
    _, number, delimiter, names = max(headers, key=lambda header: header[:2])
    column, body = _prompt_column(names) or 0, lines[1 - number :]
    if len(names) == 1:
        delimiter = "\0"  # With one column, an unquoted comma belongs to the prompt.
    rows = csv.reader(
        io.StringIO("\n".join([*body, _END])), delimiter=delimiter, skipinitialspace=True
    )
    prompts = []
    for row in rows:
        if row and row[-1].endswith(_END):
            if row != [_END]:
                raise ValueError("a quote is opened and never closed")
            break
        if any(cell.strip() for cell in row[len(names) :]):
            raise ValueError(
                f"line {rows.line_num + 1 - number} has {len(row)} cells and the header "
                f"{len(names)}; put quotes around a prompt that holds {delimiter!r}"
            )
        if row != names:
            prompts += row[column : column + 1]
    return prompts


def _from_json(text: str) -> list[str]:
    prompts = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            item: Any = json.loads(line)
        except ValueError as error:
            raise ValueError(f"line {number} is not JSON: {error}") from None
        if isinstance(item, dict) and (column := _prompt_column(list(item))) is not None:
            item = list(item.values())[column]
        if not isinstance(item, str):
            raise ValueError(
                f'line {number} is neither a string nor an object with a "prompt" string'
            )
        prompts.append(item)
    return prompts
