"""Runs under make isa-proof."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from attn8.backends.cpu import _native, machine
from foreign import ARM_RUNNERS, BUILDS, listed, on_arm, runner

pytestmark = pytest.mark.skipif(not BUILDS, reason="make isa-proof builds what these need")


@pytest.mark.parametrize(
    ("cpu", "kernels"),
    [
        ("cortex-a72", ["scalar"]),
        ("neoverse-n1", ["scalar", "neon_dotprod"]),
        ("max", ["scalar", "neon_dotprod", "neon_i8mm"]),
    ],
)
def test_arm_dispatch(cpu, kernels):
    assert listed(on_arm(cpu)) == kernels
    assert subprocess.run([*on_arm(cpu), "products", "scalar"]).returncode == 0


def test_every_x86_kernel_is_modelled():
    assert listed(runner()) == [name for name, _ in _native.instruction_sets()]


@pytest.mark.parametrize("isa", [*machine.built(), *ARM_RUNNERS])
def test_integer_products_are_exact(isa):
    ran = subprocess.run([*runner(isa), "products", isa], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "")


# The codec, its product instructions, and the CPU whose model llvm-mca uses.
LOOPS = [
    ("Avx2Int8", r"vpmaddubsw|vpaddw", "icelake-server"),
    ("Avx2Int16", r"vpmaddwd|vpaddd", "icelake-server"),
    # Skylake has the same two ports, but LLVM's model of it charges them for each 512-bit load.
    ("Avx512Int8", r"vpmaddubsw|vpaddw", "sapphirerapids"),
    ("Avx512Int16", r"vpmaddwd|vpaddd", "sapphirerapids"),
    ("AvxVnniInt8", r"\{vex\} vpdpbusd", "alderlake"),
    ("AvxVnniInt16", r"\{vex\} vpdpwssd", "alderlake"),
    ("VnniInt8", r"vpdpbusd", "icelake-server"),
    ("VnniInt16", r"vpdpwssd", "icelake-server"),
    ("AmxInt8", r"tdpbsud", None),  # llvm-mca has no timings for AMX.
    ("DotprodInt8", r"sdot", "neoverse-n2"),
    ("I8mmInt8", r"usdot", "neoverse-n2"),
    ("NeonInt16", r"smlal2?", "neoverse-n2"),
]


@pytest.fixture(scope="module")
def listings():
    binaries = {
        "x86": ("objdump", _native.__file__),
        "arm": ("aarch64-linux-gnu-objdump", Path(BUILDS, "aarch64", "runner")),
    }
    return {
        name: subprocess.check_output([tool, "-dC", "--no-show-raw-insn", binary], text=True)
        for name, (tool, binary) in binaries.items()
    }


def inner_loop(listing, function, codec, product):
    """The branch-free loop with the most products, or else the shortest that has some."""
    name = rf"{function}<[\w:() ]*::{codec}(?:, 6, false, 8)?>"
    if (function, codec) == ("multiply_tile", "AmxInt8"):
        name = "AmxInt8::multiply_group<false>"
    body = re.search(
        rf"^\w+ <void [^\n<]*::{name}[^\n]*>:\n(.*?)\n\n",
        listing,
        re.M | re.S,
    )[1]
    lines = [
        (int(at, 16), text.split("#  ")[0].strip())
        for at, text in re.findall(r"^ *(\w+):\t(.*)$", body, re.M)
    ]
    loops = []
    for end, text in lines:
        if branch := re.match(r"(?:j\w+|b\.\w+)\s+(\w+) <", text):
            loop = [text for at, text in lines if int(branch[1], 16) <= at < end]
            products = sum(bool(re.match(product, line)) for line in loop)
            if products >= 4:
                straight = not any(re.match(r"(j\w+|b\.\w+)\s", line) for line in loop)
                loops.append((straight * products, -len(loop), loop))
    return max(loops)[2]


def cycles(instructions, cpu):
    """For one iteration: in all, and on the busiest port."""
    triple = "aarch64" if "neoverse" in cpu else "x86_64"
    tool = shutil.which("llvm-mca-19") or "llvm-mca"
    report = subprocess.check_output(
        [tool, f"-mtriple={triple}", f"-mcpu={cpu}"], input="\n".join(instructions), text=True
    )
    ports = re.search(r"Resource pressure per iteration:\n.*\n(.*)", report)[1].split()
    busiest = max(float(load) for load in ports if load != "-")
    return int(re.search(r"Total Cycles:\s*(\d+)", report)[1]) / 100, busiest


@pytest.mark.parametrize(
    ("function", "codec", "product", "cpu"),
    [
        pytest.param(function, *loop, id=f"{loop[0]}-{function}")
        for loop in LOOPS
        for function in ("multiply_scores", "accumulate", "multiply_tile")
        if "Int8" in loop[0] or function != "multiply_tile"  # Linear layers have no 16 bits.
    ],
)
def test_inner_loop_spills_nothing_and_runs_near_its_port_limit(
    listings, function, codec, product, cpu
):
    loop = inner_loop(listings["arm" if cpu == "neoverse-n2" else "x86"], function, codec, product)
    spills = [x for x in loop if re.search(r"%[yz]mm", x) and re.search(r"\(%r[sb]p\)", x)]
    # A run's sums of 16 bits are added to totals that lie in memory.
    has_runs = function == "multiply_tile" and "vpaddw" in product
    totals = sum(x.startswith("vpmaddwd") for x in loop) if has_runs else 0
    assert sum("vmov" in x for x in spills) <= totals
    assert not [line for line in loop if re.match(r"(ld|st)\w*\s+q\d+.*\[sp", line)]
    if cpu:
        products = [line for line in loop if re.match(product, line)]
        assert cycles(loop, cpu)[0] <= 1.25 * cycles(products, cpu)[1]
