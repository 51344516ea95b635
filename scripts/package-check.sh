#!/usr/bin/env bash
# Installs a wheel and a git URL outside the checkout, and runs the demo from each: both without a
# compiler, and a wheel that clang has built from the git URL, with the C++ library that macOS has.
# Its kernels also take the conformance tests.
# Usage: package-check.sh VENV_BIN [WHEEL]    With a wheel, only that one is tried.
set -euo pipefail
bin=$1
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
packages=$("$bin/python" -c 'import site; print(site.getsitepackages()[0])')

quietly() { "$@" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }; }
install() { quietly "$bin/pip" install --no-cache-dir --no-deps --target "$work/$1" "$2"; }
# -S skips the editable install's import hook.
python_of() { PYTHONPATH=$work/$1:$packages "$bin/python" -S "${@:2}"; }
prints() { quietly python_of "$1" -m attn8 "${@:3}"; grep -qE "$2" "$work/log" || { cat "$work/log"; exit 1; }; }

try() {
  install "$1" "$3"
  cd "$work"
  python_of "$1" -c "import attn8; assert attn8.__file__.startswith('$work/$1')"
  prints "$1" "$2" info
  prints "$1" "Kernel: .*$2" demo --size 448 --rounds 1
  cd "$checkout"
  echo "$1 works"
}
built='(avx|amx|neon|scalar|no tuned kernel)'
missing='CPU kernels were not built'

if [ $# -ge 2 ]; then
  try wheel "$built" "$2"
  exit
fi

quietly "$bin/python" -m build --sdist --outdir "$work"
mkdir "$work/repository"
tar -xf "$work"/*.tar.gz -C "$work/repository" --strip-components 1
git -C "$work/repository" init --quiet
git -C "$work/repository" add --all
git -C "$work/repository" -c user.name=check -c user.email= commit --quiet --message sdist
wheel() { quietly "$bin/pip" wheel --no-cache-dir --no-deps --wheel-dir "$work/$1" "$2"; }

CXX=no-such-compiler wheel plain "$work"/*.tar.gz
try wheel-without-a-compiler "$missing" "$work"/plain/*-py3-none-any.whl
CXX=no-such-compiler try git-without-a-compiler "$missing" "git+file://$work/repository"

export ATTN8_REQUIRE_KERNELS=1
# Only the sets that can run here. For Windows, clang builds them all.
ATTN8_ONLY=$("$bin/python" -c 'from attn8.backends.cpu import machine; print(*machine.runnable(), sep=";")') \
  CXX=${CLANG:-$(command -v clang++-19 || echo clang++)} CXXFLAGS=-stdlib=libc++ \
  wheel clang "git+file://$work/repository"
try wheel-by-clang "$built" "$work"/clang/*.whl
OMP_NUM_THREADS=1 python_of wheel-by-clang -m pytest -q tests/conformance tests/weights/test_kernel.py \
  -k 'not reference and not torch- and not scalar and not past_32_bits and not very_long and not composable'
