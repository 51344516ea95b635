#!/usr/bin/env bash
# Runs the Arm kernels under qemu and the x86 ones in software. Usage: isa-proof.sh VENV_BIN
set -euo pipefail
bin=$1

build() {
  cmake -S tests/native -B "build/$1" -DCMAKE_BUILD_TYPE=Release "${@:2}" >/dev/null
  cmake --build "build/$1" --parallel "$(nproc)" | grep -v '^\[' || [ "${PIPESTATUS[0]}" = 0 ]
}
build modelled -DMODELLED=ON
build aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++

# Reading 8-bit inputs and packed sequences is the same code on every instruction set.
OMP_NUM_THREADS=1 ATTN8_TEST_FOREIGN=build "$bin/pytest" -q -n auto tests/native \
  tests/conformance/test_{accuracy,values,visibility,shapes,pages,tolerance}.py tests/weights/test_kernel.py \
  -k 'not very_long and not any_combination'
