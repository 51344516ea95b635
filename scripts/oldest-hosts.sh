#!/usr/bin/env bash
# The hosts' tests on the oldest versions that attn8 declares. Usage: oldest-hosts.sh VENV_BIN
set -euo pipefail
bin=$1
# The environment names a plugin that the older huggingface_hub lacks.
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

# Into a folder that goes in front of the environment's own packages.
install() {
  [ -d "$bin/../$1" ] || "$bin/pip" install --quiet --no-compile --target "$bin/../$1" "${@:2}"
}

install oldest-hosts 'transformers==5.17.*' 'diffusers==0.40.*' 'torch==2.10.*'
# RecurrentGemma there raises its own error for a cache without a config, before attn8 can.
# That diffusers offloads groups only where there is an accelerator.
OMP_WAIT_POLICY=passive PYTHONPATH="$bin/../oldest-hosts" "$bin/pytest" -q -p xdist.plugin -n 2 -m 'not pretrained' \
  -k 'not recurrent_gemma and not offloads_groups' \
  tests/hosts/test_{transformers,transformers_cache,diffusers,checkpoints}.py \
  tests/blocks/test_{families,cache,state}.py tests/convolutions/test_{pending,models}.py
# What that torch's compilers do otherwise.
OMP_WAIT_POLICY=passive PYTHONPATH="$bin/../oldest-hosts" PYTEST_ADDOPTS='' "$bin/pytest" -q \
  -k 'aot_inductor or one_dynamic_graph or (einsum_keeps and bhid) or (empty_tensors and heads)' \
  tests/dispatch/test_dispatch.py tests/intercept/test_same_meaning.py tests/conformance/test_shapes.py

install transformers-4 'transformers==4.57.*'
PYTHONPATH="$bin/../transformers-4" "$bin/pytest" -q tests/hosts/check_transformers_4.py
