"""Runs under make isa-proof and make windows-proof."""

import pytest

from attn8.backends.cpu import samples
from attn8.numerics.metrics import relative_error
from foreign import FOREIGN_ISAS, use_for_convolutions


@pytest.mark.parametrize("foreign_isa", FOREIGN_ISAS)
def test_a_convolution_matches_the_portable_kernels(foreign_isa, monkeypatch):
    wanted = [samples.convolution("scalar", is_doubled) for is_doubled in (False, True)]
    use_for_convolutions(foreign_isa, monkeypatch)
    for is_doubled, want in enumerate(wanted):
        assert relative_error(samples.convolution("scalar", bool(is_doubled)), want) < 0.015
