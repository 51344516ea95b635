#!/usr/bin/env bash
# Runs the Arm kernels under qemu and the x86 ones in software, once make has built them.
# Usage: isa-proof.sh VENV_BIN
set -euo pipefail
bin=$1

# Reading 8-bit inputs and packed sequences is the same code on every instruction set.
OMP_NUM_THREADS=1 ATTN8_TEST_FOREIGN=build "$bin/pytest" -q -n auto tests/native \
  tests/conformance/test_{accuracy,values,visibility,shapes,pages,tolerance}.py tests/weights/test_kernel.py \
  tests/blocks/test_steps.py \
  -k 'not very_long and not any_combination'
