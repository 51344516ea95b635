#!/usr/bin/env bash
# Runs the CPU kernels' tests under ASan and UBSan. Usage: sanitize.sh VENV_BIN
set -euo pipefail
bin=$1
target=$PWD/build/sanitized
rm -rf "$target"
# The other sets would take most of the build's time, and never run.
ATTN8_ONLY=$("$bin/python" -c 'from attn8.backends.cpu import machine; print(*machine.runnable(), sep=";")')
ATTN8_ONLY=$ATTN8_ONLY ATTN8_REQUIRE_KERNELS=1 "$bin/pip" install --quiet --no-deps --target "$target" \
  --config-settings cmake.define.ATTN8_SANITIZE=ON .

# -S skips the editable install's import hook, so that the sanitized build is the one imported.
PYTHONPATH=$target:$("$bin/python" -c 'import site; print(site.getsitepackages()[0])')
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
# Python and torch keep memory until they exit.
export PYTHONPATH LD_PRELOAD ASAN_OPTIONS=detect_leaks=0
"$bin/python" -S -c "from attn8.backends.cpu import _native; assert _native.__file__.startswith('$target')"
"$bin/python" -S -m pytest -q --capture=sys tests/conformance tests/backends/test_cpu.py \
  tests/weights/test_kernel.py tests/convolutions/test_{kernel,pending}.py \
  tests/blocks/test_{families,steps,state,padding,generation}.py -m 'not allocator' \
  -k 'not reference and not torch- and not past_32_bits and not very_long and not composable and not compiled_code'
