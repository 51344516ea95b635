"""Makes this repository a ComfyUI custom node when it is cloned into custom_nodes/."""

import importlib
import sys
from pathlib import Path

if __name__ == "attn8":
    # Python started beside the clone has taken this folder for the installed package.
    _search_path, _beside = list(sys.path), Path(__file__).resolve().parent.parent
    try:
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _beside]
        del sys.modules["attn8"]
        importlib.import_module("attn8")
    finally:
        sys.path[:] = _search_path

from attn8.hosts.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
