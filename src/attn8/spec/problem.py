"""One attention call in the single form that backends see."""

from dataclasses import dataclass

import torch

from attn8.spec.options import Option, declared_in, option
from attn8.torch_private import in_forward_differentiation

# In place of a block: the descale has one row for each token of the packed sequences.
PER_PACKED_TOKEN = 0


@dataclass(slots=True)
class Operand:
    """Q, K or V as [batch, heads, tokens, channels]."""

    data: torch.Tensor
    descale: torch.Tensor | None = None  # [sequences, heads, blocks, 1], each possibly broadcast.
    block: int = 1
    zero_point: int = 0


@dataclass(slots=True)
class Problem:
    """Q, K and V share a batch; K and V share heads, which divide those of Q."""

    query: Operand
    key: Operand
    value: Operand
    out_dtype: torch.dtype
    precision: str = "auto"
    given_scale: float | None = None

    # The options, in the order of the operator's arguments. Saved programs name them, so a new one
    # goes last.

    # Four axes, broadcast to [batch, heads, queries, keys].
    mask: torch.Tensor | None = option("Tensor?", hides_keys=True, in_sdpa=True)
    # Query i sees keys i - left to i + right, counted from the last of each if bottom_right.
    left: int | None = option("SymInt?", hides_keys=True, in_sdpa=True)
    right: int | None = option("SymInt?", hides_keys=True, in_sdpa=True)
    bottom_right: bool = option("bool", False, in_sdpa=True)
    softcap: float | None = option("float?", in_sdpa=False)
    sinks: torch.Tensor | None = option("Tensor?", in_sdpa=False)  # [heads]
    # [batch or 1, 1, positions, rotary width]
    cos: torch.Tensor | None = option("Tensor?", in_sdpa=True)
    sin: torch.Tensor | None = option("Tensor?", in_sdpa=True)
    interleaved: bool = option("bool", False, in_sdpa=True)
    # With these the batch is 1, and sequences lie end to end along the tokens.
    query_offsets: torch.Tensor | None = option("Tensor?", in_sdpa=True)
    key_offsets: torch.Tensor | None = option("Tensor?", in_sdpa=True)
    return_lse: bool = option("bool", False, in_sdpa=False)
    dropout_p: float = option(None, 0.0, in_sdpa=True)
    # The most relative error of a head. Dispatch honours it, with any backend.
    tolerance: float | None = option("float?", in_sdpa=True)

    @property
    def options(self) -> list[Option]:
        """Those that this call uses."""
        return [
            each
            for each in OPTIONS
            if (setting := getattr(self, each.name)) is not each.default
            and (each.default is None or setting != each.default)
        ]

    @property
    def option_tensors(self) -> dict[str, torch.Tensor]:
        return {each.name: getattr(self, each.name) for each in self.options if each.is_tensor}

    @property
    def hides_keys(self) -> bool:
        return any(each.hides_keys for each in self.options)

    @property
    def fits_sdpa(self) -> bool:
        return all(each.in_sdpa for each in self.options)

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.query, self.key, self.value

    @property
    def device(self) -> torch.device:
        return self.query.data.device

    @property
    def queries(self) -> int:
        return self.query.data.shape[2]

    @property
    def keys(self) -> int:
        return self.key.data.shape[2]

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.query.data.shape[1] // max(1, self.key.data.shape[1])

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.query.data.shape[3], self.value.data.shape[3]

    @property
    def diagonal(self) -> int:
        """The key that lines up with the first query."""
        return self.keys - self.queries if self.bottom_right else 0

    @property
    def scale(self) -> float:
        if self.given_scale is not None:
            return self.given_scale
        return max(1, self.head_sizes[0]) ** -0.5  # type: ignore[no-any-return]

    @property
    def quantized(self) -> bool:
        return not (self.query.descale is self.key.descale is self.value.descale is None)

    @property
    def empty(self) -> bool:
        return self.query.data.numel() == 0 or self.value.data.numel() == 0

    @property
    def needs_gradients(self) -> bool:
        if in_forward_differentiation():
            return True
        if not torch.is_grad_enabled():
            return False
        tensors = [getattr(self, each.name) for each in OPTIONS if each.is_tensor]
        for operand in self.operands:
            tensors += [operand.data, operand.descale]
        return True in [tensor.requires_grad for tensor in tensors if tensor is not None]

    @property
    def outputs(self) -> "Outputs":
        query = self.query.data
        batch, heads, queries, _ = query.shape
        token_major = heads > 1 and 0 < query.stride(1) < query.stride(2)
        shape = (batch, heads, queries, self.head_sizes[1])
        return Outputs(shape, token_major, self.out_dtype, self.device, self.return_lse)


OPTIONS = declared_in(Problem)


@dataclass(slots=True)
class Outputs:
    """The tensors that a problem returns. Like SDPA's, the output is laid out as the query is."""

    shape: tuple[int, int, int, int]
    token_major: bool
    dtype: torch.dtype
    device: torch.device
    with_lse: bool

    @property
    def strides(self) -> tuple[int, int, int, int]:
        heads, queries, width = self.shape[1] or 1, self.shape[2] or 1, self.shape[3] or 1
        if self.token_major:
            return queries * heads * width, width, heads * width, 1
        return heads * queries * width, queries * width, width, 1

    def allocate(self) -> tuple[torch.Tensor, torch.Tensor]:
        """An uninitialised output and LSE. An LSE that is not wanted has no elements."""
        try:
            out = torch.empty_strided(
                self.shape, self.strides, dtype=self.dtype, device=self.device
            )
            return out, self.allocate_lse()
        except RuntimeError as error:
            if self.device.type != "cpu":
                raise
            raise MemoryError(f"no memory for an output of shape {self.shape}") from error

    def allocate_lse(self) -> torch.Tensor:
        shape = self.shape[:3] if self.with_lse else (0,)
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def adopt(
        self, out: torch.Tensor, lse: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Results computed elsewhere, with the promised dtypes and strides."""
        if out.dtype != self.dtype or out.stride() != self.strides:
            out = self.allocate()[0].copy_(saturated(out, self.dtype))
        if lse is None or not self.with_lse:
            return out, self.allocate_lse()
        return out, self.allocate_lse().copy_(lse)


def saturated(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Limits x so that conversion to the dtype turns no finite value into an infinity."""
    if dtype != torch.float16 or x.dtype == dtype:
        return x
    top = torch.finfo(dtype).max
    return x.where(x.isinf(), x.clamp(-top, top))


def compact(x: torch.Tensor, axes: int | None = None) -> torch.Tensor:
    """Undoes an expansion of all axes, or of the first few, so that a copy is no larger."""
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.stride()[:axes])]
