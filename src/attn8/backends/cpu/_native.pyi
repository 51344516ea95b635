from collections.abc import Sequence
from typing import Any

MAX_HEAD_SIZE: int

_Capsule = Any
_Encoding = tuple[str, _Capsule, int, float]

def instruction_sets() -> list[tuple[str, bool]]: ...
def left_out() -> list[str]: ...
def use_threads_of(library: str) -> bool: ...

class Precision:
    def __init__(
        self,
        usual: tuple[str, str, float],
        fewest_outputs: int,
        for_few_outputs: tuple[str, str, float],
        padding_bias: float,
    ) -> None: ...

class AttentionCall:
    def __init__(
        self,
        isa: str,
        precision: Precision,
        query: _Capsule,
        key: _Capsule,
        value: _Capsule,
        query_encoding: _Encoding | None = ...,
        key_encoding: _Encoding | None = ...,
        value_encoding: _Encoding | None = ...,
        scale: float = ...,
        softcap: float = ...,
        mask: _Capsule | None = ...,
        sinks: _Capsule | None = ...,
        left: int | None = ...,
        right: int | None = ...,
        bottom_right: bool = ...,
        cos: _Capsule | None = ...,
        sin: _Capsule | None = ...,
        interleaved: bool = ...,
        query_offsets: Sequence[int] = ...,
        key_offsets: Sequence[int] = ...,
        schedule: tuple[int, int, int] = ...,
    ) -> None: ...
    def pack(self, threads: int) -> None: ...
    def run(self, out: _Capsule, lse: _Capsule | None, threads: int) -> None: ...
    def run_direct(self, out: _Capsule, lse: _Capsule | None, threads: int) -> None: ...
    def run_within(
        self,
        out: _Capsule,
        tolerance: float,
        recipes: Sequence[tuple[str, str, float]],
        picture: _Capsule | None,
        threads: int,
    ) -> list[tuple[float, float, float, int]] | None: ...
    @property
    def packed_bytes(self) -> int: ...

class Page:
    def __init__(self, data: _Capsule, bits: Sequence[int], width: int, is_key: bool) -> None: ...

class PageTable:
    def __init__(self, items: tuple[tuple[Page, ...], ...]) -> None: ...

def attend_pages(
    isa: str,
    query: _Capsule,
    key_pages: PageTable,
    value_pages: PageTable,
    open_keys: _Capsule,
    open_values: _Capsule,
    out: _Capsule,
    threads: int,
    scale: float,
    mask: _Capsule | None = ...,
    lse: _Capsule | None = ...,
    softcap: float = ...,
    sinks: _Capsule | None = ...,
    left: int | None = ...,
    right: int | None = ...,
    bottom_right: bool = ...,
) -> float: ...
def encode_weights(
    isa: str, weights: _Capsule, codes: _Capsule, stretch: float, threads: int
) -> None: ...
def decode_weights(
    isa: str, codes: _Capsule, rows: _Capsule | None, out: _Capsule, threads: int
) -> None: ...
def linear(
    isa: str,
    x: _Capsule,
    codes: _Capsule,
    floats: _Capsule | None,
    bias: _Capsule | None,
    out: _Capsule,
    noise_limit: float,
    threads: int,
) -> int: ...

_Term = tuple[_Capsule, float, _Capsule | None, _Capsule | None, int]

def convolution(
    isa: str,
    x: _Term,
    is_doubled: bool,
    codes: _Capsule,
    bias: _Capsule | None,
    windows: list[tuple[int, int, int, int]],
    out: _Capsule,
    unresolved: _Capsule,
    noise_limit: float,
    threads: int,
) -> int: ...
def combine_images(
    isa: str, x: _Term, y: _Term | None, activation: int, out: _Capsule, threads: int
) -> None: ...
def group_norm(
    isa: str,
    x: _Term,
    groups: int,
    epsilon: float,
    weight: _Capsule | None,
    bias: _Capsule | None,
    scales: _Capsule,
    shifts: _Capsule,
    threads: int,
) -> None: ...
def checksum(bytes: _Capsule, threads: int) -> int: ...

class Reads:
    def __init__(self, reads: list[Any], missing: object) -> None: ...
    def are_unchanged(self) -> bool: ...

def is_same(a: object, b: object, /) -> bool: ...

OPS: list[str]

class KvBuffer:
    def __init__(self, keys: _Capsule, values: _Capsule, most_kept: int, threads: int) -> None: ...
    @property
    def length(self) -> int: ...
    @property
    def appended(self) -> int: ...
    def reorder(self, order: Sequence[int]) -> bool: ...
    def copy_to(self, keys: _Capsule, values: _Capsule, threads: int) -> None: ...

class Program:
    def __init__(self, isa: str, stages: Sequence[tuple[Any, ...]], tensors: int) -> None: ...
    def run(
        self,
        operands: list[_Capsule | KvBuffer],
        batch: int,
        tokens: int,
        precisions: Sequence[Precision | None],
        skips_padding: bool,
        threads: int,
    ) -> list[int] | None: ...
