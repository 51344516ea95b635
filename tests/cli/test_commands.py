import json
import os
import subprocess
import sys

import pytest
from PIL import Image


def attn8(*arguments, **environment):
    command = [sys.executable, "-m", "attn8", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_info():
    cpu = json.loads(attn8("info", "--json", ATTN8_ISA="scalar").stdout)["cpu"]
    assert cpu["selected"] == "scalar"
    assert {"scalar"} <= set(cpu["runnable"]) <= set(cpu["built"])


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        ("info", 0, "cpu kernel"),
        ("demo --rounds 1", 0, "Relative error"),
        ("bench kernel", 2, "eval extra"),
    ],
)
def test_without_the_extras(command, status, text):
    extras = "PIL psutil scipy transformers diffusers matplotlib skimage soundfile jiwer"
    script = f"import sys; sys.modules.update(dict.fromkeys({extras.split()}))\n"
    script += "from attn8.cli import main; main()"
    ran = subprocess.run(
        [sys.executable, "-c", script, *command.split()], capture_output=True, text=True
    )
    assert (ran.returncode, text in ran.stdout + ran.stderr) == (status, True)


@pytest.mark.pretrained
def test_demo(tmp_path):
    Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).save(tmp_path / "own.jpg")
    ran = attn8(
        "demo",
        "--image",
        tmp_path / "own.jpg",
        "--size",
        336,
        "--rounds",
        1,
        "--out",
        tmp_path / "o.png",
    )
    assert "whole model" in ran.stdout
    assert "Embedding cosine: " in ran.stdout
    assert Image.open(tmp_path / "o.png").format == "PNG"


def test_demo_without_a_network(tmp_path):
    ran = attn8(
        "demo", "--rounds", 1, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1"
    )
    assert ran.returncode == 0
    assert "no network" in ran.stdout
    assert "Relative error" in ran.stdout


def test_a_bad_image_gets_one_line(tmp_path):
    (tmp_path / "notes.png").write_text("no image")
    ran = attn8("demo", "--image", tmp_path / "notes.png")
    assert ran.returncode == 2
    assert ran.stderr.startswith("error: cannot read")
