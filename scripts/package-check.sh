#!/usr/bin/env bash
# Installs a wheel and a git URL outside the checkout, with and without a compiler, and runs the
# demo from each. Clang builds the wheel, with the C++ library that macOS has, and its kernels
# also take the conformance tests.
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
wheel() { quietly "$bin/pip" wheel --no-cache-dir --no-deps --wheel-dir "$work/$1" "$work"/*.tar.gz; }

CXX=no-such-compiler wheel plain
try wheel-without-a-compiler "$missing" "$work"/plain/*-py3-none-any.whl
CXX=no-such-compiler try git-without-a-compiler "$missing" "git+file://$work/repository"

export ATTN8_REQUIRE_KERNELS=1
# The development install has built every set with this compiler.
ATTN8_ONLY=avx2 try git "$built" "git+file://$work/repository"
CXX=${CLANG:-$(command -v clang++-19 || echo clang++)} CXXFLAGS=-stdlib=libc++ wheel clang
try wheel-by-clang "$built" "$work"/clang/*.whl
OMP_NUM_THREADS=1 python_of wheel-by-clang -m pytest -q tests/conformance tests/weights/test_kernel.py \
  -k 'not reference and not torch- and not scalar and not past_32_bits and not very_long and not composable'
