"""Float types as arguments of attn8's operators.

AOTInductor in torch 2.10 hands an operator the wrong ScalarType, such as float64 for float32. So
they travel as integers: torch's own, to which it also converts the dtypes in older saved programs.
"""

import torch

DTYPE_NUMBERS = {torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.bfloat16: 15}
NUMBERED_DTYPES = {number: dtype for dtype, number in DTYPE_NUMBERS.items()}
