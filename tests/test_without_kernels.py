"""An installation that had no compiler. Each case gets a process that cannot find the extension."""

import subprocess
import sys

import pytest

SETUP = """
import sys, warnings
sys.modules["attn8.backends.cpu._native"] = None
import torch, attn8
from torch.nn.functional import scaled_dot_product_attention as sdpa
torch.set_grad_enabled(False)
warnings.simplefilter("always")
q, k, v = torch.randn(3, 1, 2, 600, 64)
"""
CASES = {
    "calls": """
want = sdpa(q, k, v)
torch.testing.assert_close(attn8.attention(q, k, v), want)
torch.testing.assert_close(attn8.attention(q, k, v, tolerance=0.03), want)
torch.testing.assert_close(attn8.prepare(q, k, v).run(), want)
cache = attn8.KVCache()
cache.append(k, v)
torch.testing.assert_close(cache.attend(q[:, :, -1:]), want[:, :, -1:], atol=0.01, rtol=0)
assert not attn8.compat.int8_attention_is_available("cpu")
try:
    attn8.attention(q, k, v, backend="cpu")
    sys.exit("a named backend did not refuse")
except ValueError as error:
    assert "pip install" in str(error)
""",
    "a short call": "attn8.attention(q[:, :, :1], k, v)",
    "a model": """
model = torch.nn.TransformerEncoderLayer(128, 2, batch_first=True).eval()
x = torch.randn(1, 900, 128)
want = model(x)
attn8.apply(model, linear=True)
torch.testing.assert_close(model(x), want, atol=1e-4, rtol=0)
assert attn8.stats(model).exact == 1
""",
    "a stack, many times": """
layers = (torch.nn.TransformerEncoderLayer(128, 2, batch_first=True) for _ in range(2))
model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 900, 128)
want = model(x)
attn8.apply(model, linear=True)
for _ in range(6):
    torch.testing.assert_close(model(x), want, atol=1e-4, rtol=0)
""",
}


def run(code):
    ran = subprocess.run([sys.executable, "-c", SETUP + code], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran


@pytest.mark.parametrize("case", CASES)
def test_all_runs_exactly_with_one_warning_that_names_the_remedy(case):
    assert run(CASES[case]).stderr.count("CPU kernels were not built; install") == 1


def test_info_says_what_is_missing():
    out = run("from attn8.cli.info import info; info()").stdout
    assert "CPU kernels were not built; install" in out
