"""The layer that makes a call: its name, its counts, and the warnings of its model."""

import functools
import os
import threading
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from attn8.torch_private import run_while_tracing

_NO_ATTENTION = (
    "it met no attention in this forward pass; it catches scaled_dot_product_attention, the "
    "attention functions of transformers, and softmax(q @ k.T) @ v"
)
_KEY_BYTES, _TAG_BYTES = 8, 256

_lock = threading.Lock()
_callers: "weakref.WeakValueDictionary[bytes, Caller]" = weakref.WeakValueDictionary()
_tallies: "weakref.WeakSet[Tally]" = weakref.WeakSet()


class _Thread(threading.local):
    calls = 0  # Of attention, that any caller has counted outside compiled code.


this_thread = _Thread()


@dataclass(eq=False)
class Notices:
    """Tells the user of one model why attn8 is idle, once for each cause."""

    subject: str = "this model"
    strict: bool = False
    given: set[str] = field(default_factory=set)
    met_attention: bool = False

    def give(self, reason: str) -> None:
        message = f"attn8 is idle in {self.subject}: {reason}"
        if self.strict:
            raise RuntimeError(message)
        with _lock:
            is_new = reason not in self.given
            self.given.add(reason)
        if is_new:
            warnings.warn(message, stacklevel=2)


class Caller:
    """A compiled graph takes one as a tensor, its tag.

    Anything else would have each of a model's repeated blocks compiled anew.
    """

    def __init__(self, name: str | None = None, notices: Notices | None = None) -> None:
        self.name, self.notices = name, notices or Notices()
        self.low_precision = 0
        # These are counted under the interpreter's lock alone, for speed.
        self.short_calls: defaultdict[str, int] = defaultdict(int)
        self.linear_calls = self.convolution_calls = self.block_calls = 0
        self.unfused: defaultdict[str, int] = defaultdict(int)
        self.reasons: Counter[str] = Counter()
        key = os.urandom(_KEY_BYTES)  # A saved graph takes its tags to other processes.
        text = (name or "").encode().ljust(_TAG_BYTES - _KEY_BYTES, b"\0") + key
        self.tag = torch.tensor(list(text), dtype=torch.uint8, device="cpu")
        _callers[key] = self

    @staticmethod
    def of(tag: torch.Tensor) -> "Caller":
        text = bytes(tag.tolist())
        return _callers.get(text[-_KEY_BYTES:]) or _stranger(text[:-_KEY_BYTES])

    def count(self, exact_because: str | None) -> None:
        this_thread.calls += 1
        with _lock:
            self.notices.met_attention = True
            if exact_because is None:
                self.low_precision += 1
            else:
                self.reasons[exact_because] += 1

    def warn(self, reason: str) -> None:
        """In compiled code, this happens as it is compiled."""
        if torch.compiler.is_dynamo_compiling():
            _warn_while_tracing(self.tag, reason)
        else:
            self.notices.met_attention = True
            self.notices.give(reason)

    def note_traced_call(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            _note_while_tracing(self.tag)
        else:
            this_thread.calls += 1
            self.notices.met_attention = True

    def expect_attention(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            _expect_while_tracing(self.tag)
        elif not self.notices.met_attention:
            self.notices.give(_NO_ATTENTION)


class Tally:
    """Counts the calls of many layers at once. Each learns of them when a total is wanted."""

    def __init__(
        self, linear: Sequence[Caller] = (), blocks: Sequence[Caller] = (),
        short: Sequence[tuple[Caller, str]] = (),
    ) -> None:  # fmt: skip
        self.pending, self._callers = 0, (linear, blocks, short)
        with _lock:
            _tallies.add(self)

    def settle(self) -> None:
        calls, self.pending = self.pending, 0
        linear, blocks, short = self._callers if calls else ((), (), ())
        for caller in linear:
            caller.linear_calls += calls
        for caller in blocks:
            caller.block_calls += calls
        for caller, reason in short:
            caller.short_calls[reason] += calls

    __del__ = settle


@functools.lru_cache(maxsize=1024)
def _stranger(name: bytes) -> Caller:
    """Stands for a layer of an exported program whose model is gone."""
    return Caller(name.rstrip(b"\0").decode(errors="replace"))


@run_while_tracing
def _warn_while_tracing(tag: torch.Tensor, reason: str) -> None:
    notices = Caller.of(tag).notices
    notices.met_attention = True
    notices.give(reason)


@run_while_tracing
def _note_while_tracing(tag: torch.Tensor) -> None:
    Caller.of(tag).notices.met_attention = True


@run_while_tracing
def _expect_while_tracing(tag: torch.Tensor) -> None:
    if not (notices := Caller.of(tag).notices).met_attention:
        notices.give(_NO_ATTENTION)


@dataclass(frozen=True)
class Stats:
    """Attention calls since ``apply``, of all threads. ``reasons`` counts the exact ones."""

    low_precision: int
    exact: int
    reasons: dict[str, int]
    linear: int = 0  # Calls of linear layers that ran in 8 bits.
    # With linear layers in 8 bits: the shares of the weights that stayed float, by the reason.
    float_weights: dict[str, float] = field(default_factory=dict)
    blocks: int = 0  # Calls of blocks that ran fused.
    unfused: dict[str, int] = field(default_factory=dict)  # Those that did not, by the reason.
    convolutions: int = 0  # Calls of convolutions that ran in 8 bits.

    def __str__(self) -> str:
        lines = [f"{self.low_precision} attention calls in low precision, {self.exact} exact"]
        lines += [f"  {count}: {reason}" for reason, count in self.reasons.items()]
        lines += [f"{self.linear} linear calls in 8 bits"] * bool(self.linear)
        lines += [f"{self.convolutions} convolutions in 8 bits"] * bool(self.convolutions)
        if self.blocks or self.unfused:
            lines.append(f"{self.blocks} calls of blocks fused, {sum(self.unfused.values())} not")
            lines += [f"  {count}: {reason}" for reason, count in self.unfused.items()]
        if self.float_weights:
            lines.append(f"{sum(self.float_weights.values()):.1%} of the weights stayed float")
            lines += [f"  {share:.1%}: {reason}" for reason, share in self.float_weights.items()]
        return "\n".join(lines)


def total(callers: Iterable[Caller]) -> Stats:
    low_precision = linear = blocks = convolutions = 0
    reasons, unfused = Counter[str](), Counter[str]()
    with _lock:
        for tally in _tallies:
            tally.settle()
        for caller in callers:
            low_precision += caller.low_precision
            linear, blocks = linear + caller.linear_calls, blocks + caller.block_calls
            convolutions += caller.convolution_calls
            reasons += caller.reasons + Counter(caller.short_calls)
            unfused += Counter(caller.unfused)
    exact, by_reason = reasons.total(), dict(reasons.most_common())
    of_blocks = blocks, dict(unfused.most_common())
    return Stats(low_precision, exact, by_reason, linear, {}, *of_blocks, convolutions)
