"""The manual's examples run, its commands parse, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

import attn8
import tabular
from attn8.cli import app
from commands import attn8_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.M | re.S)


@pytest.mark.filterwarnings("error:attn8 is idle")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            x, id=x.stem, marks=[pytest.mark.pretrained] * ("from_pretrained" in text_of(x))
        )
        for x in PAGES
        if blocks(x, "python")
    ],
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # attn8 reads the source of modules.
    script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    with torch.enable_grad():  # Puts the mode back afterwards.
        assert runpy.run_path(str(script))["attn8"] is attn8


def test_every_command_in_the_docs_parses():
    shell = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    lines = [line for line in shell.splitlines() if line.startswith("attn8 ")]
    assert len(lines) > 10
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)[1:]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", text_of(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]


def test_the_version_is_the_packages():
    assert f'\nversion = "{attn8.__version__}"\n' in text_of(ROOT / "pyproject.toml")


@pytest.mark.pretrained
@torch.no_grad()
def test_the_sam2_example_finds_the_cup():
    example = runpy.run_path(str(ROOT / "examples/sam2_video.py"))
    model = attn8.apply(example["load"](), linear=True, tolerance=0.03)
    first, second = example["track"](model, example["panning_video"](2))
    assert 0.12 < first.float().mean() < 0.16
    assert (first & second).sum() > 0.85 * (first | second).sum()


@pytest.mark.pretrained
def test_the_workers_of_the_search_example_find_the_answers(tmp_path):
    assert attn8_command("convert", "sentence-transformers/all-MiniLM-L6-v2", tmp_path) == 0
    command = [sys.executable, ROOT / "examples/search_workers.py", tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r": (\w+)", printed) == ["Steep", "Tyres"]


@pytest.mark.parametrize("library", tabular.BUILDERS)
def test_the_example_of_tables(library, tmp_path, capsys):
    checkpoint = tabular.BUILDERS[library](tmp_path, tabular.TINY[library]).model_path
    example = runpy.run_path(str(ROOT / "examples/tables.py"))
    example["main"](example["classifier"](library, checkpoint), rows=200)
    assert re.search(r"accuracy .*%\n\d+ attention calls", capsys.readouterr().out)
