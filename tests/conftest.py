import math
import os
import random
from collections import defaultdict
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from engines import TRITON_DEVICE, Engine

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
if find_spec("hypothesis"):  # A bare GPU machine lacks it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

if TRITON_DEVICE:
    ISAS = ()  # The GPU backend is tested without building the extension.
else:
    import foreign
    from attn8.backends.cpu import leads, machine

    ISAS = machine.runnable()


def pytest_addoption(parser):
    parser.addoption(
        "--share",
        type=float,
        default=1,
        help="run this share of each test's cases, and at least one",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each engine keeps its own share of a test's cases, the same on every run."""
    if (share := config.getoption("share")) < 1:
        groups = defaultdict(list)
        for item in items:
            given = getattr(item, "callspec", None) and item.callspec.params
            kernels = [x.isa for x in (given or {}).values() if isinstance(x, Engine)]
            groups[item.nodeid.partition("[")[0], *kernels].append(item)
        kept = {
            item
            for key, own in groups.items()
            for item in random.Random(str(key)).sample(own, math.ceil(share * len(own)))
        }
        config.hook.pytest_deselected(items=[x for x in items if x not in kept])
        items[:] = [x for x in items if x in kept]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    monkeypatch.setenv("ATTN8_ISA", request.param)
    return request.param


collect_ignore = [] if TRITON_DEVICE else ["gpu"]


def engines(precisions):
    """Every backend and instruction set, in each of the precisions."""
    if TRITON_DEVICE:
        found = [Engine("triton", None, precision, TRITON_DEVICE) for precision in precisions]
        if TRITON_DEVICE == "cpu":
            found += [Engine("triton", "gluon", x) for x in precisions if x in ("auto", "fp8")]
    elif foreign.BUILDS:
        found = [
            Engine("cpu", isa, precision)
            for isa in foreign.FOREIGN_ISAS
            for precision in precisions
        ]
    else:
        kernels = [*(("cpu", isa) for isa in ISAS), ("reference", None)]
        found = [Engine(*kernel, precision) for kernel in kernels for precision in precisions]
        found.append(Engine(None, None, "exact"))
    return pytest.fixture(params=found, ids=str)


@engines(["auto", "int16"])
def engine(request, monkeypatch):
    """The precisions that keep their bound on any input."""
    return request.param.activate(monkeypatch)


@engines(["auto"])
def auto_engine(request, monkeypatch):
    return request.param.activate(monkeypatch)


@engines(["auto", "int8", "int16", "fp8"])
def any_engine(request, monkeypatch):
    return request.param.activate(monkeypatch)


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    with ExitStack() as stack:
        if TRITON_DEVICE == "cpu":
            stack.enter_context(import_module("quick_interpreter").quickened())
            stack.enter_context(import_module("gluon_model").installed())
        elif TRITON_DEVICE:  # A test expects the kernel, and not torch's while that is on trial.
            import_module("attn8.backends.triton.launcher").tries_in_this_process = True
        yield


@pytest.fixture(autouse=True, scope="session")
def no_tuning_of_the_users(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTN8_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def real_timing():
    """The kernels count as far ahead, however busy the machine is. Gives what would time them."""
    with pytest.MonkeyPatch.context() as patch:
        real = None if TRITON_DEVICE else leads._stored_or_timed
        if real:
            patch.setattr(leads, "_stored_or_timed", lambda *_: 10.0)
        yield real
