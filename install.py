"""ComfyUI-Manager runs this after cloning the repository as a custom node."""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", "pip", "install", str(Path(__file__).parent)], check=True)
