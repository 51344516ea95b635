#!/usr/bin/env bash
# Builds one wheel, and tests it under the pinned torch and under the newest with torchvision.
# Usage: lpips-check.sh VENV_BIN
set -euo pipefail
bin=$1
newest=build/venv-newest
rm -rf build/wheel
ATTN8_REQUIRE_KERNELS=1 "$bin/pip" wheel --quiet --no-deps --wheel-dir build/wheel .
wheel=$(echo build/wheel/*.whl)
"$bin/python" -m venv --clear "$newest"
"$newest/bin/pip" install --quiet "${wheel}[lpips]" pytest hypothesis
"$newest/bin/python" -c 'import torch, torchvision; print("torch", torch.__version__)'
"$newest/bin/pytest" -q tests/lab/quality/test_lpips.py tests/conformance tests/backends/test_cpu.py
scripts/package-check.sh "$bin" "$PWD/$wheel"
