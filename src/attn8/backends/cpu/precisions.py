"""The recipes of attention, as the C++ core takes them."""

import functools

from attn8.backends.cpu import _native
from attn8.spec.recipe import FINEST, PADDING_BIAS, RECIPES


@functools.cache
def native_precision(name: str) -> "_native.Precision":
    return _native.Precision(
        usual=RECIPES[name][:3],
        fewest_outputs=RECIPES[name].fewest_outputs,
        for_few_outputs=FINEST[:3],
        padding_bias=PADDING_BIAS,
    )
