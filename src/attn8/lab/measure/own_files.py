"""Tells attn8's own reports from a user's files."""

import re
from pathlib import Path

_BEGINNINGS = re.compile(
    rb'<title>attn8 |\A# attn8 (check:|benchmark|eval)|\A\{\s*"format": "attn8-'
    rb"|\Aline,time,speed-up,|\Acase,arm,"
)


def is_a_report(path: Path) -> bool:
    """Or the folder of an evaluation, with its images."""
    if path.is_dir():
        return path.name.startswith("attn8-eval-") and is_a_report(path / "results.json")
    if path.name == "items.csv":
        return is_a_report(path.with_name("results.json"))
    if path.suffix.lower() not in (".html", ".md", ".csv", ".json"):
        return path.name == "attn8-demo.png"
    try:
        with path.open("rb") as file:
            return bool(_BEGINNINGS.search(file.read(300)))
    except OSError:
        return False
