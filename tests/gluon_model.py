"""Runs Hopper's Gluon kernel in Triton's interpreter, which has no Gluon of its own.

Layouts are dropped. Each role is a thread, and they take turns in a random order. Copies land late,
and a product fails if its shared memory changes before it is awaited. So the model shows a wrong
result, a deadlock or a buffer that is freed too early. It says nothing of the compiled code.
"""

import contextlib
import importlib
import random
import sys
import threading
import types
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

GLUON = "triton.experimental.gluon"


def number(x):
    return int(x.handle.data.item()) if isinstance(x, tl.tensor) else int(getattr(x, "value", x))


class Shared:
    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, list(array.shape)

    def index(self, at):
        assert 0 <= number(at) < len(self.array)
        return Shared(self.array[number(at)], self.dtype)

    def slice(self, start, length):
        return Shared(self.array[number(start) :][: number(length)], self.dtype)

    def permute(self, order):
        return Shared(self.array.transpose(order), self.dtype)

    def load(self, layout=None):
        handle = interpreter.TensorHandle(self.array.copy(), self.dtype)
        return tl.tensor(handle, tl.block_type(self.dtype, self.shape))

    @property
    def type(self):
        return self


def allocate_shared_memory(dtype, shape, layout):
    shape = [number(size) for size in shape]
    if dtype == tl.int64:
        return Shared(np.array([[Barrier()] for _ in range(shape[0])]), dtype)
    return Shared(np.full(shape, 127, interpreter._get_np_dtype(dtype)), dtype)


class Barrier:
    def init(self, arrivals):
        self.arrivals = self.missing = number(arrivals)
        self.bytes = self.phase = 0

    def change(self, arrivals=0, nbytes=0):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + nbytes
        assert self.missing >= 0, "too many arrivals in one phase"
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.arrivals, self.phase + 1

    def invalidate(self):
        assert (self.missing, self.bytes) == (self.arrivals, 0), "the barrier is still in use"


class Core:
    """Runs one role at a time, or lands a copy."""

    def __init__(self):
        self.random, self.copies, self.waiting = random.Random(0), [], {}
        self.yielded = threading.Semaphore(0)

    def wait_until(self, is_ready=lambda: True):
        turn = threading.Semaphore(0)
        self.waiting[turn] = is_ready
        self.yielded.release()
        turn.acquire()

    def warp_specialize(self, roles, warps, registers):
        failures = []

        def play(function, arguments):
            try:
                self.wait_until()
                with np.errstate(all="ignore"):
                    function(*arguments)
            except BaseException as failure:
                failures.append(failure)
            self.yielded.release()

        for role in roles:
            threading.Thread(target=play, args=tuple(role), daemon=True).start()
            self.yielded.acquire()
        while self.waiting and not failures:
            choices = [turn for turn, is_ready in self.waiting.items() if is_ready()] + self.copies
            if not choices:
                failures.append(AssertionError("deadlock"))
            elif (chosen := self.random.choice(choices)) in self.copies:
                self.copies.remove(chosen)
                chosen()
            else:
                del self.waiting[chosen]
                chosen.release()
                self.yielded.acquire()
        unfinished, self.copies, self.waiting = self.copies, [], {}
        if failures:
            raise failures[0]
        assert not unfinished, "nobody waited for a copy"

    def wait(self, barrier, parity):
        self.wait_until(lambda: barrier.array[0].phase & 1 != number(parity))

    def arrive(self, barrier):
        barrier.array[0].change(arrivals=1)
        self.wait_until()

    def async_load(self, tile_map, place, barrier, to):
        start = number(place[-1]) * to.array.itemsize
        assert start % 16 == 0
        tile = tile_map.load(place).handle.data
        to.array[...] = 127

        def land():
            to.array[...] = tile
            barrier.array[0].change(nbytes=-tile.nbytes)

        self.copies.append(land)


class Product:
    in_flight = threading.local()

    def __init__(self, a, b, start, use_acc, is_async):
        self.read = [(x.array, x.array.copy()) for x in (a, b) if isinstance(x, Shared)]
        a = a.load() if isinstance(a, Shared) else a
        self.result = tl.dot(a, b.load(), start if use_acc else None, out_dtype=start.dtype)
        self.type = self
        vars(self.in_flight).setdefault("products", []).append(self)

    @classmethod
    def wait(cls, outstanding, deps):
        products = cls.in_flight.products
        del products[: len(products) - number(outstanding)]
        (awaited,) = deps
        assert awaited not in products, "this product may not have finished"
        assert all(now.tobytes() == then.tobytes() for now, then in awaited.read), "overwritten"
        return awaited.result


class Language(types.ModuleType):
    """Triton's own, without the layouts."""

    def __getattr__(self, name):
        return (lambda *_, **__: None) if name.endswith("Layout") else getattr(tl, name)


def _modules():
    core, space = Core(), types.SimpleNamespace
    language = Language("language")
    vars(language).update(
        allocate_shared_memory=allocate_shared_memory,
        arange=lambda start, end, _: tl.arange(start, end),
        convert_layout=lambda x, *_, **__: x,
        full_like=lambda x, value: tl.full(x.shape, value, x.dtype),
        inline_asm_elementwise=lambda _, __, bits, *___: (bits[0] >> 8).to(tl.int8),
        shared_memory_descriptor=Shared,
        to_tensor=lambda x: tl.full((), x, tl.int32),
        warp_specialize=core.warp_specialize,
        zeros=lambda shape, dtype, _: tl.full(shape, 0, dtype),
    )
    hopper = space(
        fence_async_shared=tuple,
        warpgroup_mma=Product,
        warpgroup_mma_wait=Product.wait,
        tma=space(async_load=core.async_load),
        mbarrier=space(
            MBarrierLayout=tuple,
            arrive=core.arrive,
            expect=lambda x, nbytes: x.array[0].change(1, number(nbytes)),
            init=lambda x, arrivals: x.array[0].init(arrivals),
            invalidate=lambda x: x.array[0].invalidate(),
            wait=core.wait,
        ),
    )
    gluon = space(jit=triton.jit, constexpr_function=lambda x: x, language=language)
    host = space(TensorDescriptor=lambda *fields: TensorDescriptor(*fields[:4]))
    return {
        "triton.experimental": space(gluon=gluon),
        GLUON: gluon,
        f"{GLUON}.language": language,
        f"{GLUON}.language.nvidia": space(hopper=hopper),
        f"{GLUON}.language.nvidia.hopper": hopper,
        f"{GLUON}.nvidia": space(hopper=host),
    }


@contextlib.contextmanager
def installed():
    with contextlib.ExitStack() as stack:
        for holder in (tl.block_type, tl.core.tensor_descriptor_base):
            stack.enter_context(mock.patch.object(holder, "layout", None, create=True))
        with mock.patch.dict(sys.modules, _modules()):
            importlib.import_module("attn8.backends.triton.kernels.hopper")
            loaded = {name: x for name, x in sys.modules.items() if name.startswith("attn8")}
        sys.modules.update(loaded)
        yield
