"""Runs under make windows-proof."""

import subprocess

import pytest

from attn8.backends.cpu import machine
from foreign import FOREIGN_ISAS, ON_WINE, runner

pytestmark = pytest.mark.skipif(not ON_WINE, reason="make windows-proof builds what these need")


def test_windows_finds_the_sets_that_this_cpu_has():
    assert [*FOREIGN_ISAS] == [isa for isa in machine.runnable() if isa not in ("scalar", "amx")]


@pytest.mark.parametrize("isa", ["scalar", *FOREIGN_ISAS])
def test_integer_products_are_exact(isa):
    ran = subprocess.run([*runner(), "products", isa], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "")
