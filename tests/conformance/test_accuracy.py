"""Each kernel is held to the error that it really has on Gaussian input, not to the promise."""

import torch

from oracle import attention64, head_error, inputs

# A tenth to a quarter above what was measured.
USUAL = {"auto": 0.015, "int8": 0.015, "int16": 0.0004, "fp8": 0.058, "exact": 1e-6}
NARROWER_CODES = {"avx2": 0.025, "avx512": 0.025, "neon_dotprod": 0.017}
ON_GPUS = {"auto": 0.022, "int8": 0.022, "int16": 0.001, "fp8": 0.062}


def usual_error(engine):
    if engine.backend == "triton":
        return ON_GPUS[engine.precision]
    if engine.precision in ("auto", "int8"):
        return NARROWER_CODES.get(engine.isa, USUAL["int8"])
    return USUAL[engine.precision]


def test_error_is_that_of_the_format(any_engine):
    tensors = inputs(128, 256)
    error = head_error(any_engine(*tensors), attention64(*tensors)[0])
    assert error <= usual_error(any_engine)
    # Far less would mean that another precision ran.
    assert any_engine.precision == "exact" or error >= usual_error(any_engine) / 4


def test_rounding_does_not_scale_or_shift_the_output(any_engine):
    tensors = inputs(128, 256)
    out, want = any_engine(*tensors).double(), attention64(*tensors)[0]
    slope = (out * want).sum() / want.square().sum()
    shift = (out - want).mean() / want.std()
    assert torch.stack([slope - 1, shift]).abs().max() <= usual_error(any_engine) / 5
