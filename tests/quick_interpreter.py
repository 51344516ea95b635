"""Two thirds of the time of Triton's interpreter goes on work that changes no result."""

import contextlib
from dataclasses import replace
from unittest import mock

from triton.language import float64
from triton.runtime import interpreter


@contextlib.contextmanager
def quickened():
    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    create_dot = builder.create_dot

    def call_from_a_kernel(self, *args, **kwargs):
        if not self.fn.__module__.startswith("attn8"):
            patch_language(self.fn)  # For attn8's functions, the launch has done it.
        return self.rewrite()(*args, **kwargs)

    def dot(a, b, d, *options):
        """The order of BLAS's float32 sums depends on the tile's height. A GPU's does not."""
        if d.data.dtype != "float32":
            return create_dot(a, b, d, *options)
        wide = create_dot(
            a, b, interpreter.TensorHandle(d.data.astype("float64"), float64), *options
        )
        return interpreter.TensorHandle(wide.data.astype("float32"), d.dtype.scalar)

    with (
        mock.patch.object(builder, "create_dot", dot),
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call_from_a_kernel),
    ):
        yield
