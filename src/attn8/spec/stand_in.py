"""The base of tensors that have a shape but no memory."""

from typing import Any

import torch
from torch import Tensor

from attn8.torch_private import tensor_without_data

NEED_NO_VALUES = frozenset(
    [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__]
    + [
        getattr(Tensor, x).__get__
        for x in ["shape", "ndim", "dtype", "layout", "requires_grad", "is_nested"]
    ]
)
_META = torch.device("meta")


class StandIn(Tensor):
    """To torch's C++ it is a meta tensor, so code that takes its memory directly is refused."""

    _device: torch.device

    def __new__(cls, shape: tuple[int, ...], like: Tensor) -> Any:
        self = tensor_without_data(cls, shape, like.dtype, _META)
        self._device = like.device
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return vars(self).get("_device") or self.device

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"
