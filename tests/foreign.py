"""Runs problems on kernels that this CPU lacks, through tests/native's runner."""

import os
import struct
import subprocess
from pathlib import Path

import torch

from attn8.backends.cpu import _native
from attn8.backends.cpu.backend import CpuBackend
from attn8.spec.recipe import FINEST, PADDING_BIAS, RECIPES

BUILDS = os.environ.get("ATTN8_TEST_FOREIGN")  # Where scripts/isa-proof.sh built the runners.
ARM_CPUS = {"neon_dotprod": "neoverse-n1", "neon_i8mm": "max"}
FOREIGN_ISAS = ("avx_vnni", "avx512_vnni", "amx", *ARM_CPUS)
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.uint8: 7, torch.bool: 8}
SCORE_FORMATS = {"int8": 0, "int16": 1, "fp8": 1}
VALUE_FORMATS = {"int8": 0, "int16": 1, "fp8": 2}


def runner(isa=None, cpu=None):
    cpu = cpu or ARM_CPUS.get(isa)
    if cpu:
        return ["qemu-aarch64", "-cpu", cpu, Path(BUILDS, "aarch64", "runner")]
    return [Path(BUILDS, "modelled", "runner")]


def encoded(x):
    if x is None or x.ndim != 4:
        return struct.pack("q", -1)
    data = torch.empty(x.shape, dtype=x.dtype).copy_(x).flatten().view(torch.uint8)
    return struct.pack("5q", DTYPES[x.dtype], *x.shape) + data.numpy().tobytes()


def encoded_precision(usual):
    recipes = (
        struct.pack("2if", SCORE_FORMATS[each.scores], VALUE_FORMATS[each.values], each.noise_limit)
        for each in (usual, FINEST)
    )
    return b"".join(recipes) + struct.pack("qf4x", usual.fewest_outputs, PADDING_BIAS)


def attend(isa, precision, tensors, settings, out, lse, pages=b""):
    """Fills the output and the LSE, and returns the noise of the pages."""
    scale, softcap, left, right, *flags = settings
    reach = (2**60 if side is None else side for side in (left, right))
    request = b"".join(
        [
            encoded_precision(RECIPES[precision]),
            *map(encoded, tensors),
            struct.pack("2d4q", scale, softcap or 0, *reach, *flags),
            encoded(out),
            encoded(lse),
            pages,
        ]
    )
    command = [*runner(isa), "pages" if pages else "attend", isa]
    reply = subprocess.check_output(command, input=request)
    for x, data in ((out, reply[: out.nbytes]), (lse, reply[out.nbytes : -4])):
        if data:
            x.copy_(torch.frombuffer(bytearray(data), dtype=x.dtype).view(x.shape))
    return struct.unpack("f", reply[-4:])[0]


def run_on(isa, monkeypatch):
    def run(_, problem):
        out, lse = problem.outputs.allocate()
        sinks = None if problem.sinks is None else problem.sinks[None, :, None, None]
        tensors = *(x.data for x in problem.operands), problem.mask, sinks, problem.cos, problem.sin
        names = "scale", "softcap", "left", "right", "bottom_right", "interleaved"
        settings = [getattr(problem, name) for name in names]
        lse_rows = lse[..., None] if problem.return_lse else None
        attend(isa, problem.precision, tensors, settings, out, lse_rows)
        return out, lse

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
        return attend(isa, "auto", tensors, settings, out, lse, key_pages + value_pages)

    monkeypatch.setattr(CpuBackend, "run", run)
    for name, stand_in in {"Page": page, "PageTable": table, "attend_pages": attend_pages}.items():
        monkeypatch.setattr(_native, name, stand_in)


class Linear:
    """Stands in for the extension's class."""

    def __init__(self, isa, weights):
        self.isa, self.weights = isa, torch.from_dlpack(weights)

    def watch(self, weights):
        pass

    def run(self, x, bias, out, noise_limit, threads):
        x, bias, out = (y and torch.from_dlpack(y) for y in (x, bias, out))
        tables = (x, self.weights, bias, out)
        request = b"".join(
            encoded(y if y is None else y.reshape(1, 1, -1, y.shape[-1])) for y in tables
        )
        command = [*runner(self.isa), "linear", self.isa]
        reply = subprocess.check_output(command, input=request + struct.pack("f", noise_limit))
        out.copy_(torch.frombuffer(bytearray(reply[: out.nbytes]), dtype=out.dtype).view(out.shape))
        return [token for (token,) in struct.iter_unpack("q", reply[out.nbytes :])]
