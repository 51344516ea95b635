"""Small blocks, and the kinds of state that their code may read or write."""

import collections
import contextvars
import dataclasses
import enum
import functools
import itertools
import logging
import operator
import os
import random
import sys
import threading
import types
import uuid
import weakref

import numpy
import torch
from torch import nn
from torch.nn import functional

WIDTH = 64


class Block(nn.Module):
    """`gain` gets the block, and gives a number or a tensor that multiplies its attention."""

    def __init__(self, gain=lambda _: 1.0):
        super().__init__()
        self.qkv, self.out, self.gain = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), gain

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        out = functional.scaled_dot_product_attention(q, k, v)
        return self.out(out.transpose(1, 2).flatten(2) + x)

    def forward(self, x):
        return x + self.gain(self) * self.attend(x)


def stack(*blocks):
    """The same weights for the same kinds of block."""
    model = nn.Sequential(*blocks).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for module in model.modules():
            for x in module.parameters() if isinstance(module, nn.Linear) else ():
                x.normal_(0, x.shape[-1] ** -0.5, generator=generator)
    return model


# Each of these puts a number somewhere for a block, and gives how the block's code reads it and
# how the user changes it. All start at one.
SETTINGS = {}


def setting(function):
    SETTINGS[function.__name__] = function
    return function


def _own_class(block, **attributes):
    block.__class__ = type("Own", (type(block),), attributes)
    return type(block)


def _item(container, key):
    return functools.partial(operator.setitem, container, key)


@setting
def attribute(block):
    block.strength = 1.0
    return lambda self: self.strength, functools.partial(setattr, block, "strength")


@setting
def absent_attribute(block):
    return lambda self: getattr(self, "late", 1.0), functools.partial(setattr, block, "late")


@setting
def class_attribute(block):
    kind = _own_class(block, shared=1.0)
    return lambda self: self.shared, functools.partial(setattr, kind, "shared")


@setting
def attribute_that_hides_the_classes(block):
    _own_class(block, hidden=1.0)
    return lambda self: self.hidden, functools.partial(setattr, block, "hidden")


@setting
def dict_of_the_class(block):
    kind = _own_class(block, steering={"by": 1.0})
    return lambda self: type(self).steering["by"], _item(kind.steering, "by")


@setting
def replaced_method(block):
    kind = _own_class(block, factor=lambda _: 1.0)
    return lambda self: self.factor(), lambda x: setattr(kind, "factor", lambda _: x)


@setting
def property_over_super(block):
    base = _own_class(block, _level=1.0, level=property(lambda self: self._level))

    class Derived(base):
        @property
        def level(self):
            return super().level

    block.__class__ = Derived
    return lambda self: self.level, functools.partial(setattr, base, "_level")


@setting
def slot(block):
    block.slotted = type("Slotted", (), {"__slots__": ("by",)})()
    block.slotted.by = 1.0
    return lambda self: self.slotted.by, functools.partial(setattr, block.slotted, "by")


@setting
def other_class_of_an_object(block):
    block.kind = type("First", (), {"by": 1.0})()
    return lambda self: self.kind.by, lambda x: setattr(
        block.kind, "__class__", type("Next", (), {"by": x})
    )


@setting
def other_dict_of_an_object(block):
    block.holder = type("Holder", (), {})()
    block.holder.by = 1.0
    return lambda self: self.holder.by, lambda x: setattr(block.holder, "__dict__", {"by": x})


@setting
def deep_container(block):
    block.nest = inner = [1.0]
    for depth in range(8):
        block.nest = [{"in": block.nest}, (block.nest,), types.SimpleNamespace(on=block.nest)][
            depth % 3
        ]
    return lambda self: self.nest[0]["in"].on[0]["in"].on[0]["in"][0], _item(inner, 0)


@setting
def sum_of_a_dict(block):
    block.terms = {"first": 1.0}
    return lambda self: sum(self.terms.values()), lambda x: block.terms.update(second=x - 1)


@setting
def order_of_a_dict(block):
    block.ordered = collections.OrderedDict({1.0: None})

    def change(x):
        block.ordered[x] = None
        block.ordered.move_to_end(x, last=False)

    return lambda self: next(iter(self.ordered)), change


@setting
def dict_with_attributes(block):
    block.config = type("AttrDict", (dict,), {"__getattr__": dict.__getitem__})(by=1.0)
    return lambda self: self.config.by, _item(block.config, "by")


@setting
def members_of_a_set(block):
    block.members = {1.0}
    return lambda self: max(self.members), lambda x: (block.members.clear(), block.members.add(x))


@setting
def deque(block):
    block.recent = collections.deque([1.0], maxlen=2)
    return lambda self: self.recent[-1], block.recent.append


@setting
def dataclass_and_named_tuple(block):
    options = dataclasses.make_dataclass("Options", ["by"])(1.0)
    block.pair = collections.namedtuple("Pair", "name options")("x", options)
    return lambda self: self.pair.options.by, functools.partial(setattr, options, "by")


@setting
def enumeration(block):
    def change(x):
        block.mode = enum.Enum("Mode", {"ON": x}).ON

    change(1.0)
    return lambda self: self.mode.value, change


@setting
def array(block):
    block.array = numpy.ones((2, 3), numpy.float32)
    return lambda self: self.array[1, 2], _item(block.array, (1, 2))


@setting
def tensor(block):
    block.vector = torch.ones(WIDTH)
    return lambda self: self.vector, block.vector.fill_


@setting
def keyword_of_a_partial(block):
    block.partial = functools.partial(lambda by: by, by=1.0)
    return lambda self: self.partial(), _item(block.partial.keywords, "by")


@setting
def argument_of_a_partial(block):
    block.first = functools.partial(operator.getitem, values := [1.0], 0)
    return lambda self: self.first(), _item(values, 0)


@setting
def bound_method(block):
    owner = type("Owner", (), {"by": 1.0, "read": lambda self: self.by})()
    block.method = owner.read
    return lambda self: self.method(), functools.partial(setattr, owner, "by")


@setting
def closure(_):
    value = 1.0

    def change(x):
        nonlocal value
        value = x

    return lambda _: value, change


@setting
def default_argument(_):
    def read(_, by=1.0):
        return by

    return read, lambda x: setattr(read, "__defaults__", (x,))


@setting
def attribute_of_a_function(_):
    def read(_):
        return read.by

    read.by = 1.0
    return read, functools.partial(setattr, read, "by")


@setting
def reloaded_code(_):
    read = eval("lambda _: 1.0")
    return read, lambda x: setattr(read, "__code__", eval(f"lambda _: {x}").__code__)


@setting
def global_variable(_):
    table = {"BY": 1.0}
    return eval("lambda _: BY", table), _item(table, "BY")


@setting
def global_that_hides_a_builtin(_):
    table = {}
    return eval("lambda _: abs(1.0)", table), lambda x: table.update(abs=lambda _: x)


@setting
def imported_module(_):
    name = f"settings_{uuid.uuid4().hex}"
    module = sys.modules[name] = types.ModuleType(name)
    module.BY, table = 1.0, {}
    exec(f"def read(_):\n from {name} import BY\n return BY", table)
    return table["read"], functools.partial(setattr, module, "BY")


@setting
def context_variable(_):
    variable = contextvars.ContextVar("by", default=1.0)
    return lambda _: variable.get(), variable.set


@setting
def thread_local(_):
    local = threading.local()
    return lambda _: getattr(local, "by", 1.0), functools.partial(setattr, local, "by")


@setting
def environment(_):
    name = f"GAIN_{uuid.uuid4().hex}"
    return lambda _: float(os.environ.get(name, "1")), lambda x: os.environ.update({name: str(x)})


@setting
def weak_reference(block):
    block.kept = type("Kept", (), {"by": 1.0})()
    reference = weakref.ref(block.kept)
    return lambda _: reference().by, functools.partial(setattr, block.kept, "by")


@setting
def index_as_text(block):
    block.layer_idx, block.by_layer = 0, {"0": 1.0}

    def change(x):
        block.layer_idx += 1
        block.by_layer[str(block.layer_idx)] = x

    return lambda self: self.by_layer[f"{self.layer_idx}"], change


# No guard can watch these.
UNWATCHABLE = {}


def unwatchable(function):
    UNWATCHABLE[function.__name__] = function
    return function


@unwatchable
def value_of_a_tensor(block):
    block.number = torch.ones(())
    return lambda self: self.number.item(), block.number.fill_


@unwatchable
def buffer_of_another_library(block):
    block.memory = memoryview(bytearray(8)).cast("d")
    block.memory[0] = 1.0
    return lambda self: self.memory[0], _item(block.memory, 0)


@unwatchable
def cached_function(_):
    values = [1.0]
    read = functools.cache(lambda: values[0])
    return lambda _: read(), lambda x: (values.insert(0, x), read.cache_clear())


@unwatchable
def large_array(block):
    block.table = numpy.ones(100_000)
    return lambda self: self.table[7], _item(block.table, 7)


# Each gives what a block's code does, and a function that counts how often it was done.
EFFECTS = {}


def effect(function):
    EFFECTS[function.__name__] = function
    return function


@effect
def counter(block):
    block.calls = 0
    return lambda self: setattr(self, "calls", self.calls + 1), lambda: block.calls


@effect
def counter_of_the_class(block):
    kind = _own_class(block, total=0)
    return lambda self: setattr(type(self), "total", self.total + 1), lambda: kind.total


@effect
def through_its_dict(block):
    return lambda self: vars(self).update(seen=vars(self).get("seen", 0) + 1), lambda: block.seen


@effect
def list_in_a_dict(block):
    block.log = {"hidden": []}
    return lambda self: self.log["hidden"].append(1), lambda: len(block.log["hidden"])


@effect
def bound_append(block):
    block.add = (items := []).append
    return lambda self: self.add(1), lambda: len(items)


@effect
def default_dict(block):
    block.lists = collections.defaultdict(list)
    return lambda self: self.lists[len(self.lists)], lambda: len(block.lists)


@effect
def collections_counter(block):
    block.counts = collections.Counter()
    return lambda self: self.counts.update(["calls"]), lambda: block.counts["calls"]


@effect
def written_array(block):
    block.sums = numpy.zeros(2)
    return lambda self: self.sums.__iadd__(1), lambda: block.sums[0]


@effect
def written_buffer(block):
    block.register_buffer("steps", torch.zeros(()))
    return lambda self: self.steps.add_(1), lambda: int(block.steps)


@effect
def written_global(_):
    table = {"CALLS": 0}
    exec("def count(_):\n global CALLS\n CALLS += 1", table)
    return table["count"], lambda: table["CALLS"]


@effect
def written_closure(_):
    calls = 0

    def count(_):
        nonlocal calls
        calls += 1

    return count, lambda: calls


@effect
def mutable_default(_):
    def count(_, seen=[]):  # noqa: B006
        seen.append(1)

    return count, lambda: len(count.__defaults__[0])


@effect
def set_context_variable(_):
    variable = contextvars.ContextVar("calls", default=0)
    return lambda _: variable.set(variable.get() + 1), variable.get


@effect
def iterator(block):
    block.numbers = itertools.count()
    return lambda self: next(self.numbers), lambda: int(repr(block.numbers)[6:-1])


@effect
def random_numbers(block):
    block.random, twin = random.Random(0), random.Random(0)
    draws = [twin.random() for _ in range(500)]

    def count():
        (copy := random.Random()).setstate(block.random.getstate())
        return draws.index(copy.random())

    return lambda self: self.random.random(), count


@effect
def log_messages(_):
    logger, records = logging.Logger("block"), []
    logger.addFilter(records.append)
    return lambda _: logger.warning("called"), lambda: len(records)


@effect
def with_its_errors_ignored(block):
    block.tries = 0

    def count(self):
        try:  # noqa: SIM105
            self.tries += 1
        except:  # noqa: E722
            pass

    return count, lambda: block.tries
