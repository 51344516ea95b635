#!/usr/bin/env bash
# Runs a wheel outside the checkout: by default, one built from the sdist.
# Usage: package-check.sh VENV_BIN [WHEEL]
set -euo pipefail
bin=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [ $# -lt 2 ]; then
  "$bin/python" -m build --outdir "$work/dist" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
fi
"$bin/pip" install --quiet --no-deps --target "$work/site" "${2:-$(echo "$work"/dist/*.whl)}"
cd "$work"
PYTHONPATH=$work/site:$("$bin/python" -c 'import site; print(site.getsitepackages()[0])') \
  "$bin/python" -S - <<PYTHON
import attn8, torch
assert attn8.__file__.startswith("$work")
x = torch.randn(1, 2, 100, 32)
want = torch.nn.functional.scaled_dot_product_attention(x, x, x)
assert (attn8.attention(x, x, x, backend="cpu") - want).norm() < 0.05 * want.norm()
print("the wheel works")
PYTHON
