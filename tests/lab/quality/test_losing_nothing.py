"""A rerun, a changed checkpoint or an odd file never costs a result, or mixes two."""

import json
import os
from pathlib import Path

import pytest
import soundfile
import transformers
from PIL import Image

from attn8.lab.measure.media import list_files, open_sound
from commands import attn8_command


def save_model():
    config = transformers.ViTConfig(
        image_size=32, hidden_size=32, num_hidden_layers=1, num_attention_heads=1
    )
    transformers.ViTModel(config).save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("model")


def save_image(name="images/1.png", red=200):
    Image.new("RGB", (32, 32), (red, 9, 9)).save(name)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    save_model(), save_image("images/0.png"), save_image(red=0)


def evaluate(*arguments):
    return attn8_command("eval", "vision", "images", "--model", "model", *arguments)


@pytest.mark.parametrize(("change", "name"), [(save_model, "model"), (save_image, "input")])
def test_a_run_resumes_only_on_the_same_model_and_inputs(capsys, change, name):
    def interrupted():
        result = json.loads(path.read_text())
        path.write_text(json.dumps(result | {"complete": False, "entries": result["entries"][:1]}))
        return result["entries"][0]

    path = Path("out/results.json")
    evaluate("--out", "out")
    first = interrupted()
    assert evaluate("--out", "out") == 0
    assert interrupted() == first
    change()
    assert evaluate("--out", "out") == 2
    assert name in capsys.readouterr().err


def test_another_config_replaces_a_finished_result_only_when_told():
    assert [evaluate("--out", "out") for _ in range(2)] == [0, 0]
    kept = Path("out/results.json").read_text()
    assert evaluate("--out", "out", "--test", "int16") == 2
    assert Path("out/results.json").read_text() == kept
    assert evaluate("--out", "out", "--test", "int16", "--fresh") == 0


def test_in_the_default_folder_the_last_result_is_moved_aside():
    assert [evaluate("--test", arm) for arm in ("auto", "int8", "int16")] == [0, 0, 0]
    folders = (Path(f"attn8-eval-vision{x}", "results.json") for x in ("-1", "-2", ""))
    tests = [json.loads(path.read_text())["config"]["tests"] for path in folders]
    assert tests == [["auto"], ["int8"], ["int16"]]


def test_a_name_that_is_not_utf_8_costs_nothing():
    name = os.fsdecode(b"caf\xe9")
    save_image(f"images/{name}.png")
    assert evaluate("--out", "out") == 0
    assert all("caf" in Path("out", x).read_text() for x in ("report.html", "items.csv"))
    soundfile.write("sound.wav", [0.0] * 99, 8000)
    assert len(open_sound(Path("sound.wav").rename(f"{name}.wav"), 8000)) == 99


def test_check_skips_what_it_cannot_read_and_writes_its_page(capsys):
    Path("images/<b>.png").write_text("no image")
    assert attn8_command("check", "model", "images", "--precision", "INT8") == 0
    printed, page = capsys.readouterr().out, Path("attn8-check.html").read_text()
    assert printed.startswith("No, attn8 replaces no call")
    assert "on 2 of your inputs" in printed
    assert ("&lt;b&gt;.png" in page, "<b>" in page, page.count("data:image/png")) == (1, 0, 1)
    assert attn8_command("check", "model", "absent.png") == 2


@pytest.mark.parametrize(
    ("command", "precious"),
    [
        ("check model images --out images/notes.md", "images/notes.md"),
        ("check model model/../images/notes.md --out images/notes.md", "images/notes.md"),
        ("check model links --out images/notes.md", "images/notes.md"),
        ("check model images --out model/README.md", "model/README.md"),
        ("eval embeddings out/items.csv --model model --out out", "out/items.csv"),
        ("eval vision images --model model --out images", "images/items.csv"),
        ("eval layers --model model --save-plan model/config.json", "model/config.json"),
        ("bench model model --fresh --out model/config.json", "model/config.json"),
        ("bench run sweep.toml --fresh --out images/../sweep.toml", "sweep.toml"),
        ("report r.md --out r.md", "r.md"),
        ("demo --image images/0.png --out links/../images/0.png", "images/0.png"),
    ],
)
def test_no_command_overwrites_its_input(capsys, command, precious):
    file = Path(precious)
    file.parent.mkdir(exist_ok=True)
    if not file.exists():
        file.write_text('[[kernel]]\nshape = "1,1,64,64,64"\n')
    Path("links").mkdir()
    Path("links/notes.md").symlink_to("../images/notes.md")
    before = file.read_bytes()
    assert attn8_command(*command.split()) == 2
    assert "is an input" in capsys.readouterr().err
    assert file.read_bytes() == before


def test_check_replaces_its_own_page_in_an_input_folder(monkeypatch):
    monkeypatch.chdir("images")
    assert [attn8_command("check", "../model", ".", "--precision", "int8") for _ in "12"] == [0, 0]


@pytest.mark.parametrize("suffix", ["html", "md", "csv"])
def test_hidden_folders_and_earlier_reports_are_not_inputs(capsys, suffix):
    Path("images/.git").mkdir()
    save_image("images/.git/2.png")
    Path("images/gone.png").symlink_to("nowhere")
    command = f"check model images --precision int8 --out images/found.{suffix}"
    assert [attn8_command(*command.split()) for _ in "12"] == [0, 0]
    assert "Skipped: cannot read images/gone.png" in capsys.readouterr().out
    assert evaluate("--out", "images/attn8-eval-vision") == 0
    assert [x.name for x in list_files([Path("images")])] == ["0.png", "1.png", "gone.png"]
