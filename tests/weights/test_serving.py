"""A model may be changed while other threads serve it."""

import contextlib
import copy
import gc
import sys
import threading
import weakref

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn

import attn8
from architectures import blocks
from attn8.backends.cpu import _native
from attn8.blocks.weights import Weights
from attn8.hosts.patch import patch_of
from attn8.numerics.metrics import relative_error
from models import needs_tuned_kernel
from toy_blocks import WIDTH, Block, stack

pytestmark = [needs_tuned_kernel, pytest.mark.filterwarnings("ignore:attn8 is idle")]

X = torch.randn(2, 6, WIDTH, generator=torch.Generator().manual_seed(0))
BUILDS = {
    "fused": lambda: stack(Block(), Block()),
    "single layers": lambda: stack(nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH)),
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad(), blocks.in_8_bits(0.01):  # Most tokens then read the floats too.
        yield


@contextlib.contextmanager
def served(model):
    stop, errors, interval = threading.Event(), [], sys.getswitchinterval()

    @torch.no_grad()
    def serve():
        try:
            while not stop.is_set():
                model(X)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=serve) for _ in range(2)]
    sys.setswitchinterval(1e-5)
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
        sys.setswitchinterval(interval)
    assert not errors


def write(model, state):
    for name, x in model.named_parameters():
        x.data.copy_(state[name])


def new_memory(model, state):
    for name, x in model.named_parameters():
        x.data = state[name].clone()


CHANGES = {
    "load": lambda model, state: model.load_state_dict(state),
    "assign": lambda model, state: model.load_state_dict(copy.deepcopy(state), assign=True),
    "write": write,
    "new memory": new_memory,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("prepare", [lambda x: attn8.apply(x, linear=True), attn8.convert])
def test_once_a_change_has_returned_it_holds(change, build, prepare):
    model, plain = prepare(BUILDS[build]()), BUILDS[build]()
    with served(model):
        for _ in range(8):
            for x in plain.parameters():
                x.normal_(0, 0.1)
            CHANGES[change](model, plain.state_dict())
            assert relative_error(model(X), plain(X)) < 0.05


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("prepare", [lambda x: attn8.apply(x, linear=True), attn8.convert])
def test_attn8_comes_and_goes_on_a_mapped_checkpoint(build, prepare, tmp_path):
    model, path = BUILDS[build](), tmp_path / "model.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    with served(model):
        for _ in range(10):
            prepare(model)(X)
            want = attn8.remove(model)(X)
            assert not any(map(patch_of, model.modules()))
    assert torch.equal(model(X), want)


@pytest.mark.parametrize("build", BUILDS)
def test_a_write_that_is_under_way_when_a_weight_is_read_is_noticed_when_it_ends(build):
    model, plain = attn8.apply(BUILDS[build](), linear=True), BUILDS[build]()
    weight, gate = next(model.parameters()), threading.Lock()
    own = (numpy.ctypeslib.ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
    has_begun = threading.Event()

    def slow_write():
        """It has cleared the mark, and stands in one native call until its bytes are written."""
        has_begun.set()
        gate.acquire()

    with blocks.in_8_bits(), gate:
        (thread := threading.Thread(target=slow_write)).start()
        has_begun.wait()
        model(X), model(X), model(X)
        numpy.ctypeslib.as_array(own)[:] *= -1
    thread.join()
    next(plain.parameters()).neg_()
    with blocks.in_8_bits():
        assert relative_error(model(X), plain(X)) < 0.05


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_memory_lives_for_as_long_as_native_code_reads_it(build, name, monkeypatch):
    model, alive = attn8.apply(BUILDS[build](), linear=True), []
    want = model(X)
    x = getattr(next(x for x in model.modules() if isinstance(x, nn.Linear)), name)
    home, attribute = (Weights, "bound") if build == "fused" else (_native, "linear")
    stock = getattr(home, attribute)

    def replacing(*args):
        if not alive:
            storage = weakref.ref(x.untyped_storage())
            x.data = x.clone()
            gc.collect()
            alive.append(storage() is not None)
            assert alive == [True]
        return stock(*args)

    monkeypatch.setattr(home, attribute, replacing)
    assert torch.equal(model(X), want)
    assert alive == [True]
