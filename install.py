"""Installs attn8 beside ComfyUI's own packages, and replaces none of them.

ComfyUI-Manager runs this after cloning the repository as a custom node.
"""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036  ComfyUI also runs on older ones.
        sys.exit("attn8 needs Python 3.11 or later. Nothing was changed.")
    import tomllib

    project = tomllib.loads((HERE / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    floors = dict(requirement.partition(">=")[::2] for requirement in project["dependencies"])
    torch = installed_version("torch")
    if torch is None or release(torch) < release(floors["torch"]):
        sys.exit(
            f"attn8 needs torch {floors['torch']} or later, and {sys.executable} has "
            f"{torch or 'none'}. Upgrade it as ComfyUI's manual says. Nothing was changed."
        )
    pip = [sys.executable, "-m", "pip", "install"]
    if missing := [name for name in floors if installed_version(name) is None]:
        subprocess.run([*pip, *missing], check=True)
    # Left to resolve torch, pip could swap a GPU build for another.
    subprocess.run([*pip, "--no-deps", str(HERE)], check=True)


if __name__ == "__main__":
    main()
