"""Runs problems on kernels that this CPU or system lacks, through tests/native's runner."""

import os
import struct
import subprocess
from pathlib import Path

import torch

from attn8.backends.cpu import _native, backend, machine
from attn8.spec.recipe import FINEST, PADDING_BIAS, RECIPES

BUILDS = os.environ.get("ATTN8_TEST_FOREIGN")  # Where the proofs' scripts built the runners.
ON_WINE = bool(os.environ.get("ATTN8_TEST_WINE"))
ARM_CPUS = ("neoverse-n1", "max")  # Each set runs on the first that has it.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.uint8: 7, torch.bool: 8}
SCORE_FORMATS = {"int8": 0, "int16": 1, "fp8": 1}
VALUE_FORMATS = {"int8": 0, "int16": 1, "fp8": 2}


def on_arm(cpu):
    return ["qemu-aarch64", "-cpu", cpu, Path(BUILDS, "aarch64", "runner")]


def runner(isa=None):
    if ON_WINE:
        return ["wine", Path(BUILDS, "windows", "runner.exe")]
    return ARM_RUNNERS.get(isa) or [Path(BUILDS, "modelled", "runner")]


def listed(command):
    return subprocess.check_output([*command, "list"], text=True).split()


ARM_RUNNERS, FOREIGN_ISAS = {}, []
if ON_WINE:
    FOREIGN_ISAS = listed(runner())[1:]
elif BUILDS:
    ARM_RUNNERS = {isa: on_arm(cpu) for cpu in ARM_CPUS[::-1] for isa in listed(on_arm(cpu))[1:]}
    FOREIGN_ISAS = [x for x in listed(runner()) if x not in machine.runnable()] + [*ARM_RUNNERS]


def encoded(x):
    if x is None or x.ndim != 4:
        return struct.pack("q", -1)
    data = torch.empty(x.shape, dtype=x.dtype).copy_(x).flatten().view(torch.uint8)
    return struct.pack("5q", DTYPES[x.dtype], *x.shape) + data.numpy().tobytes()


def encoded_recipe(scores, values, noise_limit, *_):
    return struct.pack("2if", SCORE_FORMATS[scores], VALUE_FORMATS[values], noise_limit)


def encoded_precision(usual):
    rest = struct.pack("qf4x", usual.fewest_outputs, PADDING_BIAS)
    return encoded_recipe(*usual) + encoded_recipe(*FINEST) + rest


def attend(isa, precision, tensors, settings, out, lse, command="attend", more=b""):
    """Fills the output and the LSE, and returns the figures that follow them."""
    scale, softcap, left, right, *flags = settings
    reach = (2**60 if side is None else side for side in (left, right))
    request = b"".join(
        [
            encoded_precision(RECIPES[precision]),
            *map(encoded, tensors),
            struct.pack("2d4q", scale, softcap or 0, *reach, *flags),
            encoded(out),
            encoded(lse),
            more,
        ]
    )
    reply = subprocess.check_output([*runner(isa), command, isa], input=request)
    for x in (out, lse):
        if x is not None and x.nbytes:
            data, reply = bytearray(reply[: x.nbytes]), reply[x.nbytes :]
            x.copy_(torch.frombuffer(data, dtype=x.dtype).view(x.shape))
    return [figure for (figure,) in struct.iter_unpack("d", reply)]


def attend_problem(isa, problem, out, lse, *more):
    sinks = None if problem.sinks is None else problem.sinks[None, :, None, None]
    tensors = *(x.data for x in problem.operands), problem.mask, sinks, problem.cos, problem.sin
    names = "scale", "softcap", "left", "right", "bottom_right", "interleaved"
    settings = [getattr(problem, name) for name in names]
    return attend(isa, problem.precision, tensors, settings, out, lse, *more)


class AttentionCall:
    """Stands in for the extension's class."""

    def __init__(self, isa, problem):
        self.isa, self.problem = isa, problem

    def run(self, out, lse, threads):
        attend_problem(
            self.isa, self.problem, torch.from_dlpack(out), lse and torch.from_dlpack(lse)
        )

    def run_within(self, out, tolerance, recipes, picture, threads):
        more = struct.pack("dq", tolerance, len(recipes))
        more += b"".join(encoded_recipe(*recipe) for recipe in recipes)
        figures = attend_problem(
            self.isa, self.problem, torch.from_dlpack(out), None, "within", more
        )
        heads = [(*figures[i : i + 2], int(figures[i + 2])) for i in range(0, len(figures), 3)]
        return heads or None


def run_on(isa, monkeypatch):
    def page(data, bits, width, is_key):
        return struct.pack(f"{len(bits)}i", *bits) + encoded(
            torch.from_dlpack(data).view(1, 1, 1, -1)
        )

    def table(items):
        return struct.pack("q", len(items[0])) + b"".join(sum(items, ()))

    def attend_pages(
        _, query, key_pages, value_pages, key, value, out, threads, scale, mask,
        lse=None, softcap=0, sinks=None, left=None, right=None, bottom_right=False,
    ):  # fmt: skip
        *tensors, out, lse = (
            x and torch.from_dlpack(x)
            for x in (query, key, value, mask, sinks, None, None, out, lse)
        )
        settings = scale, softcap, left, right, bottom_right, False
        return attend(isa, "auto", tensors, settings, out, lse, "pages", key_pages + value_pages)[0]

    monkeypatch.setattr(backend, "_call", lambda problem: AttentionCall(isa, problem))
    for name, stand_in in {"Page": page, "PageTable": table, "attend_pages": attend_pages}.items():
        monkeypatch.setattr(_native, name, stand_in)


def run_linear(command, isa, tensors, result, more=b""):
    """Fills the result, which is among the tensors, and returns what follows it."""
    tensors = [x and torch.from_dlpack(x) for x in tensors]
    tables = (x if x is None else x.reshape(1, 1, -1, x.shape[-1]) for x in tensors)
    request = b"".join(map(encoded, tables)) + more
    reply, out = (
        subprocess.check_output([*runner(isa), command, isa], input=request),
        tensors[result],
    )
    out.copy_(torch.frombuffer(bytearray(reply[: out.nbytes]), dtype=out.dtype).view(out.shape))
    return reply[out.nbytes :]


def use_for_weights(isa, monkeypatch):
    def linear(_, x, codes, floats, bias, out, noise_limit, threads):
        rest = run_linear(
            "linear", isa, (codes, x, floats, bias, out), 4, struct.pack("f", noise_limit)
        )
        return struct.unpack("q", rest)[0]

    def encode(_, weights, codes, stretch, threads):
        run_linear("encode", isa, (codes, weights), 0, struct.pack("f", stretch))

    def decode(_, codes, rows, out, threads):
        assert rows is None
        run_linear("decode", isa, (codes, out), 1)

    monkeypatch.setattr(_native, "linear", linear)
    monkeypatch.setattr(_native, "encode_weights", encode)
    monkeypatch.setattr(_native, "decode_weights", decode)


def use_for_convolutions(isa, monkeypatch):
    def convolution(_, x, is_doubled, codes, bias, windows, out, unresolved, *__):
        codes, image, out = map(torch.from_dlpack, (codes, x[0], out))
        request = b"".join(map(encoded, (codes.view(1, 1, 1, -1), image, out))) + struct.pack(
            "i", x[4]
        )
        for axis, window in enumerate(windows):
            request += struct.pack("4q?7x", *window, is_doubled and axis != 1)
        reply = subprocess.check_output([*runner(isa), "convolve", isa], input=request)
        out.copy_(torch.frombuffer(bytearray(reply), dtype=out.dtype).view(out.shape))

    monkeypatch.setattr(_native, "convolution", convolution)


def run_stage(isa, steps, floats, tensors, layers, weights):
    """Writes the tensors back."""

    def listed(items):
        return struct.pack("q", len(items)) + b"".join(items)

    def of_step(op, sizes, number, places, attention, is_constant):
        numbers = _native.OPS.index(op), *sizes, number, *sum(places, ()), *attention, is_constant
        return struct.pack("4if16i2i?B?x?3x", *numbers)

    request = [
        listed([of_step(*step) for step in steps]),
        listed([b"".join(encoded(x.view(1, 1, 1, -1)) for x in layer) for layer in layers]),
        listed([encoded(x.view(1, 1, 1, -1)) for x in weights]),
        listed([encoded(x[:, None] if x.ndim == 3 else x) for x in tensors]),
        struct.pack("i", floats),
    ]
    reply = subprocess.check_output([*runner(isa), "stage", isa], input=b"".join(request))
    for x in tensors:
        data, reply = bytearray(reply[: x.nbytes]), reply[x.nbytes :]
        x.copy_(torch.frombuffer(data, dtype=x.dtype).view(x.shape))
