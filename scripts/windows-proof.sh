#!/usr/bin/env bash
# Runs the kernels under wine, once make has built them with clang and MinGW's libraries.
# Usage: windows-proof.sh VENV_BIN
set -euo pipefail
bin=$1

# One server for all calls: starting it takes seconds.
# Its folder links to the root, so it stays out of the checkout, which building an sdist walks.
WINEPREFIX=$(mktemp -d)
export WINEPREFIX WINEDEBUG=-all,err+virtual WINEDLLOVERRIDES='mscoree,mshtml='
wineserver --persistent
trap 'wineserver --kill; rm -rf "$WINEPREFIX" || true' EXIT
wineboot >/dev/null 2>&1

# Once in thousands of starts, a randomly placed heap takes an address that wine needs.
# Some containers do not allow fixed addresses.
fixed=(setarch --addr-no-randomize)
"${fixed[@]}" true || fixed=()

OMP_NUM_THREADS=1 ATTN8_TEST_FOREIGN=build ATTN8_TEST_WINE=1 "${fixed[@]}" "$bin/pytest" -q -n auto \
  tests/native/test_{windows,convolution}.py tests/weights/test_kernel.py \
  tests/conformance/test_{accuracy,values,visibility,shapes,pages,tolerance}.py \
  -k 'not very_long and not any_combination'
