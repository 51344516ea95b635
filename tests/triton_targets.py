"""Compiles the Triton kernels for a chip that is not there, and reads their machine code."""

import contextlib
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from attn8.backends.triton.kernels.arguments import TILE
from attn8.backends.triton.launch import AttentionPlan
from attn8.backends.triton.tiles import Target

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
# At a head size of 128.
MOST_INSTRUCTIONS_PER_SCORE = {
    Target("sm_90"): 10.7,
    Target("sm_89"): 14,
    Target("sm_120"): 14,
}
_REGISTERS_PER_CORE = 65536
_SHARED_PER_CORE = {"sm_90": 228 * 1024, "sm_100": 228 * 1024}
_SHARED_PER_SMALL_CORE, _SHARED_RESERVED = 100 * 1024, 1024


class StubDriver:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        if self.architecture.startswith("sm_"):
            return GPUTarget("cuda", int(self.architecture[3:]), 32)
        return GPUTarget(
            "hip", self.architecture, 64 if self.architecture.startswith("gfx9") else 32
        )


class Instruction(NamedTuple):
    address: int
    name: str
    operands: str
    is_conditional: bool

    @property
    def registers(self):
        """The first register of each operand, or None."""
        found = (re.match(r"R(\d+)", x.strip()) for x in self.operands.split(","))
        return [x and int(x[1]) for x in found]

    @property
    def written(self):
        first, *rest = self.registers
        if first is None and self.name.startswith(("SHFL", "LOP3", "ATOM")):  # After a predicate.
            first = rest[0]
        if first is None:
            return set()
        count = 2 if re.search(r"\.(64|WIDE)|^CS2R$", self.name) else 1
        if shape := re.search(r"GMMA\.64x(\d+)", self.name):
            count = int(shape[1]) // 2
        elif self.name.startswith("LDSM") and self.name[-2:] in (".2", ".4"):
            count = int(self.name[-1])
        return set(range(first, first + (4 if ".128" in self.name else count)))


class Kernel:
    def __init__(self, launch, architecture):
        with contextlib.ExitStack() as undo:
            undo.callback(driver.set_active, None)
            driver.set_active(StubDriver(architecture))
            self.compiled = launch.compile()
        self.name, self.architecture = self.compiled.name, architecture
        self.shared_bytes = self.compiled.metadata.shared
        self.threads = 32 * launch.options["num_warps"]  # Without those of other roles.
        self.assembly = self.compiled.asm["ptx" if "ptx" in self.compiled.asm else "amdgcn"]

    def _dump(self, flag):
        with tempfile.TemporaryDirectory() as folder:
            binary = Path(folder, "kernel.cubin")
            binary.write_bytes(self.compiled.asm["cubin"])
            command = [TOOLS / "cuobjdump", flag, binary]
            return subprocess.check_output(command, text=True, env={"PATH": str(TOOLS)})

    @functools.cached_property
    def _resources(self):
        return {name: int(n) for name, n in re.findall(r"(\w+):(\d+)", self._dump("-res-usage"))}

    @property
    def registers(self):
        return self._resources["REG"]

    @property
    def spilled_bytes(self):
        if self.architecture.startswith("gfx"):
            return int(re.search(r"\.private_segment_fixed_size: *(\d+)", self.assembly)[1])
        return self._resources["STACK"]

    @property
    def blocks_per_core(self):
        shared = _SHARED_PER_CORE.get(self.architecture, _SHARED_PER_SMALL_CORE)
        allotted = -(-self.registers // 8) * 8 * self.threads
        return min(
            _REGISTERS_PER_CORE // allotted, shared // (self.shared_bytes + _SHARED_RESERVED)
        )

    @functools.cached_property
    def instructions(self):
        line = r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([\w.]+)(.*?);"
        found = re.findall(line, self._dump("-sass"))
        return [
            Instruction(int(at, 16), name, rest, bool(when))
            for at, when, name, rest in found
            if name != "NOP"
        ]

    @functools.cached_property
    def inner_loops(self):
        """Those that multiply matrices, in the order of the code."""
        spans = [
            (int(re.findall(r"0x\w+", each.operands)[-1], 16), each.address)
            for each in self.instructions
            if each.name.startswith("BRA")
        ]
        products = [each.address for each in self.instructions if "MMA" in each.name]
        exits = [each.address for each in self.instructions if each.name == "EXIT"]
        spans = [
            (a, b)
            for a, b in spans
            if any(a <= at <= b for at in products) and not any(a <= at <= b for at in exits)
        ]
        spans = [
            s for s in spans if not any(s != t and s[0] <= t[0] <= t[1] <= s[1] for t in spans)
        ]
        return [[x for x in self.instructions if a <= x.address <= b] for a, b in sorted(spans)]

    def writes_to_operands_in_flight(self):
        """Hopper reads a product's left operand from its four registers until it is waited for.

        Each path is followed from each such product. A group of products ends at `gsb0`, and a
        wait says how many groups may stay in flight.
        """
        code, faults = self.instructions, set()
        after = lambda address: next(i for i, x in enumerate(code) if x.address >= address)  # noqa: E731
        for start, product in enumerate(code):
            if "GMMA" not in product.name or (left := product.registers[1]) is None:
                continue
            seen, paths = set(), [(start + 1, int("gsb0" in product.operands))]
            while paths:
                if (place := paths.pop()) in seen:
                    continue
                seen.add(place)
                (index, groups), x = place, code[place[0]]
                numbers = [int(y, 16) for y in re.findall(r"0x\w+", x.operands)]
                if x.name.startswith("WARPGROUP.DEPBAR") and groups > numbers[-1]:
                    continue
                if x.written & set(range(left, left + 4)):
                    faults.add((product, x))
                groups = min(8, groups + ("GMMA" in x.name and "gsb0" in x.operands))
                if x.name.startswith("BRA"):
                    paths.append((after(numbers[-1]), groups))
                is_last = x.name.startswith(("BRA", "EXIT")) and "," not in x.operands
                if x.is_conditional or not is_last:
                    paths.append((index + 1, groups))
        return sorted(faults)

    @property
    def serialises_products(self):
        """Whether Hopper waits for each matrix instruction, instead of for a batch of them."""
        names = [each.name for each in self.instructions]
        waits = sum(name.startswith("WARPGROUP.DEPBAR") for name in names)
        return 0 < sum("GMMA" in name for name in names) <= waits


def launches(problem, target):
    plan = AttentionPlan(problem, target)
    return plan, plan.launches(problem)[1]


def compile_for(problem, target, only=None):
    return [
        Kernel(launch, target.architecture)
        for launch in launches(problem, target)[1]
        if only is None or launch.kernel.__name__.startswith(only)
    ]


def lean_loops(problem, target):
    """Each has an exponential for every score of a whole tile. Also returns a thread's scores."""
    plan, found = launches(problem, target)
    kernel = Kernel(found[-1], target.architecture)
    scores = (64 if plan.loop.lists_lean_tiles else plan.loop.rows) * TILE.value // kernel.threads
    loops = [x for x in kernel.inner_loops if sum(each.name == "MUFU.EX2" for each in x) >= scores]
    assert loops
    # In the portable kernel a careful loop follows, which has as many once it is unrolled.
    return loops if plan.loop.lists_lean_tiles else loops[:1], scores


def instructions_per_score(problem, target):
    loops, scores = lean_loops(problem, target)
    return max(map(len, loops)) / scores


def spills_in_lean_loops(problem, target):
    """Loads and stores of spilled registers."""
    loops = lean_loops(problem, target)[0]
    return sum(each.name.startswith(("LDL", "STL")) for loop in loops for each in loop)
