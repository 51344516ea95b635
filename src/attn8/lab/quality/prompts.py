"""Prompts from DrawBench, or from a file as people really save them."""

import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

from attn8.checkpoints.hub import load_pretrained
from attn8.spec.files import parse_json, read_text

_COLUMNS = ("prompt", "prompts", "caption", "text")
_SURE_COLUMNS = ("prompt", "prompts")  # The others may be words, as in "blurry, text, watermark".
# The columns of a pair, for a model that compares two texts.
FIRST_OF_PAIRS = ("query", "question", "premise", "sentence1")
SECOND_OF_PAIRS = (*_COLUMNS, "passage", "document", "answer", "hypothesis", "sentence2")
_END = "\ufdd0"  # A noncharacter: it ends the table, unless an open quote has swallowed it.


class Row(NamedTuple):
    text: str
    others: dict[str, str]  # The rest of its cells, by their columns' names in lower case.


def load_prompts(source: str) -> list[str]:
    if source.lower() == "drawbench":
        from datasets import load_dataset

        return list(load_pretrained(load_dataset, "sayakpaul/drawbench", split="train")["Prompts"])
    return [row.text for row in load_rows(Path(source))]


def load_rows(path: Path, columns: tuple[str, ...] = _COLUMNS) -> list[Row]:
    """The first of the columns that a table has holds its texts."""
    if path.suffix.lower() not in READERS:
        raise ValueError(f"{path} is neither drawbench nor a {', '.join(READERS)} file")
    text = read_text(path).replace("\ufeff", "")  # Joined files have a mark before each part.
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)  # As pasted from a chat or a page.
    try:
        rows = READERS[path.suffix.lower()](text, columns)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    if not (filled := [x._replace(text=x.text.strip()) for x in rows if x.text.strip()]):
        raise ValueError(f"{path} holds no prompt")
    return filled


def _from_lines(text: str, _: tuple[str, ...]) -> list[Row]:
    return [Row(line, {}) for line in text.split("\n")]


def _row(names: list[str], cells: list[Any], column: int) -> Row:
    """Half an emoji breaks tokenizers."""
    texts = ["" if x is None else str(x).encode(errors="replace").decode() for x in cells]
    named = enumerate(zip(_cleaned(names), texts, strict=False))
    others = {
        name or f"column {i + 1}": x.strip() for i, (name, x) in named if i != column and x.strip()
    }
    return Row("".join(texts[column : column + 1]), others)


def _cleaned(names: list[str]) -> list[str]:
    return [name.strip().strip('"').lower() for name in names]


def _prompt_column(names: list[str], columns: tuple[str, ...]) -> int | None:
    cleaned = _cleaned(names)
    return next((cleaned.index(name) for name in columns if name in cleaned), None)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    column: int

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def _as_header(number: int, line: str, columns: tuple[str, ...]) -> _Header | None:
    splits = {x: _cleaned(next(csv.reader([line], delimiter=x))) for x in ",;\t|"}
    found = [
        _Header(number, delimiter, names, column)
        for delimiter, names in splits.items()
        if (column := _prompt_column(names, columns)) is not None
    ]
    return max(found, key=lambda header: len(header.names), default=None)


def _find_header(lines: list[str], columns: tuple[str, ...]) -> _Header:
    """The first line that names a prompt column, unless it is a title or may be data."""
    filled = [i for i, line in enumerate(lines[:20]) if line.strip(',;|\t "')]
    headers = [header for i in filled if (header := _as_header(i, lines[i], columns))]
    if not headers:
        raise ValueError(
            f"no column is called {' or '.join(columns)}; add a header, or save it as .txt"
        )
    header = headers[0]
    if header.width == 1 and len(headers) > 1 and headers[1].width > 1:
        # The word "Prompts" can be a title too, which the header then follows.
        has_gap = headers[1].line - 1 not in filled
        is_next = headers[1].line == filled[filled.index(header.line) + 1]
        header = headers[1] if is_next or (has_gap and _is_sure(headers[1])) else header
    if header.line - 1 in filled and not _is_sure(header):
        raise ValueError(
            f"line {header.line + 1} may be the header or a prompt; put the header first, "
            "and quotes around each prompt"
        )
    return header


def _is_sure(header: _Header) -> bool:
    is_of_pairs = any(name in FIRST_OF_PAIRS for name in header.names)
    return is_of_pairs or header.names[header.column] in _SURE_COLUMNS


def _from_table(text: str, columns: tuple[str, ...]) -> list[Row]:
    lines = text.split("\n")
    number, delimiter, names, column = _find_header(lines, columns)
    body = lines[number + 1 :]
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
                f"line {rows.line_num + 1 + number} has {len(row)} cells and the header "
                f"{len(names)}; put quotes around a prompt that holds {delimiter!r}"
            )
        if sorted(_cleaned(row)) == sorted(names):  # The header of another file, joined to this.
            names, column = _cleaned(row), _prompt_column(row, columns) or 0
        else:
            prompts.append(_row(names, row, column))
    return prompts


def _from_json(text: str, columns: tuple[str, ...]) -> list[Row]:
    """One array, or an item on each line."""
    if text.lstrip().startswith("["):
        return [_row_of(x, f"item {i}", columns) for i, x in enumerate(_parsed(text, "it"), 1)]
    lines = {f"line {i}": line for i, line in enumerate(text.split("\n"), 1) if line.strip()}
    return [_row_of(_parsed(line, place), place, columns) for place, line in lines.items()]


def _parsed(text: str, place: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise ValueError(f"{place} is not JSON: {error}") from None


def _row_of(item: Any, place: str, columns: tuple[str, ...]) -> Row:
    cells = item if isinstance(item, dict) else {columns[0]: item}
    column, values = _prompt_column([*cells], columns), [*cells.values()]
    if column is None or not isinstance(values[column], str | None):
        raise ValueError(f'{place} is neither a string nor an object with a "prompt" string')
    return _row([*cells], values, column)


READERS = {".txt": _from_lines, ".csv": _from_table, ".tsv": _from_table}
READERS |= {".json": _from_json, ".jsonl": _from_json}
