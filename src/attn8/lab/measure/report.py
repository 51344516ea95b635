"""Tables and pictures as terminal text, Markdown, CSV or one self-contained page."""

import base64
import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attn8.spec.files import write_atomically


@dataclass
class Table:
    title: str
    rows: list[dict[str, Any]]

    @property
    def columns(self) -> list[str]:
        fullest_first = sorted(self.rows, key=len, reverse=True)
        names = dict.fromkeys(name for row in fullest_first for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def cells(self) -> list[list[str]]:
        columns = self.columns
        return [[_text(row.get(name)) for name in columns] for row in self.rows]


@dataclass
class Picture:
    caption: str
    png: bytes

    @property
    def base64(self) -> str:
        return base64.b64encode(self.png).decode()


@dataclass
class Report:
    title: str
    notes: list[str]
    summary: Table
    details: list[Table] = field(default_factory=list)
    pictures: Callable[[], list[Picture]] = list  # Drawn only for a page.


def _text(x: Any) -> str:
    if isinstance(x, float):
        return f"{x:.0f}" if abs(x) >= 1e4 else f"{x:.6f}" if 0.999 < x < 1 else f"{x:.4g}"
    return "" if x is None else str(x)


def as_text(report: Report) -> str:
    table = [report.summary.columns, *report.summary.cells()]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([*lines, "", *report.notes])


def as_markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\|`*\[\]<>&])", r"\\\1", " ".join(text.split()))

    lines = [f"# {escaped(report.title)}", "", *(f"- {escaped(note)}" for note in report.notes)]
    for table in (report.summary, *report.details):
        rows = [table.columns, ["---"] * len(table.columns), *table.cells()]
        lines += ["", f"## {escaped(table.title)}", ""]
        lines += ["| " + " | ".join(map(escaped, row)) + " |" for row in rows]
    return "\n".join(lines) + "\n"


def as_csv(report: Report) -> str:
    """The most detailed table. Text that a spreadsheet would evaluate gets a leading apostrophe."""

    def inert(x: Any) -> Any:
        return f"'{x}" if isinstance(x, str) and re.match(r"\s*[=+\-@]|[\t\r]", x) else x

    table, out = (report.summary, *report.details)[-1], io.StringIO()
    columns = table.columns
    csv.writer(out).writerows(
        [map(inert, columns), *([inert(row.get(c)) for c in columns] for row in table.rows)]
    )
    return out.getvalue()


def as_html(report: Report) -> str:
    import jinja2

    source = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(report=report, pictures=report.pictures())


_WRITERS = {".md": as_markdown, ".csv": as_csv, ".html": as_html}


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"cannot tell the format of {path}; end it in {', '.join(_WRITERS)}")


def write_report(report: Report, path: Path) -> None:
    check_format(path)
    write_atomically(path, _WRITERS[path.suffix.lower()](report))


def plot(caption: str, draw: Callable[[Any], None], height: float = 3.6) -> Picture:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    png = io.BytesIO()
    with rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        figure = Figure((7.5, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(png, format="png", dpi=110)
    return Picture(caption, png.getvalue())
