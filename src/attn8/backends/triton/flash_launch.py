"""The launches that feed FlashAttention's FP8 kernel, and the call of that kernel."""

import functools
from typing import NamedTuple

import torch

from attn8.backends.protocol import KernelError, Tensors
from attn8.backends.triton import inputs, trials
from attn8.backends.triton.compiled import Launch, Plans, Trial, constants
from attn8.backends.triton.flash_backend import Kernel
from attn8.backends.triton.kernels.arguments import TILE, count_of, disguised
from attn8.backends.triton.kernels.head_scaled import ROWS, Coded, code_heads, guess_scales
from attn8.backends.triton.kernels.rotation import BLOCK
from attn8.backends.triton.launch import outline_of
from attn8.backends.triton.launcher import Launcher
from attn8.backends.triton.tiles import Target
from attn8.backends.triton.workspace import recipe_for
from attn8.spec.problem import Problem


class Held(NamedTuple):
    codes: list[torch.Tensor]
    descales: list[torch.Tensor]


class FlashPlan:
    def __init__(self, problem: Problem, target: Target, kernel: Kernel) -> None:
        self._target, self._kernel, self._outputs = target, kernel, problem.outputs
        self._options = {"softmax_scale": problem.scale, "causal": problem.right == 0}
        recipe = recipe_for(problem, target)._replace(pass_through=False)
        self._recipe, self._width = constants(recipe), recipe.width
        self._extent = inputs.extent(problem)
        self.launcher = Launcher(problem.device, target.interpreted)

    def coding(self, problem: Problem) -> tuple[Held, list[Launch]]:
        extent, like = self._extent, problem.query.data
        heads, stride = len(like) * extent.key_heads, -(-len(like) * extent.key_heads // 16) * 16
        codes = [
            like.new_empty(
                len(like), x.data.shape[2], x.data.shape[1], self._width, dtype=torch.uint8
            )
            for x in problem.operands
        ]
        conditioning = like.new_empty(heads, 2, self._width, dtype=torch.float32)
        scales = conditioning.new_empty(9, stride)
        hadamard = like.new_empty(BLOCK.value**2, dtype=torch.int16)
        coded = Coded(codes[0], codes[1], codes[2], conditioning, scales, stride, hadamard)
        shared = coded, extent, *map(inputs.source, problem.operands), *inputs.rotary(problem)
        slots = count_of(extent.keys.slots) + extent.group * count_of(extent.queries.slots)
        programs = extent.key_heads * slots * TILE.value // ROWS.value
        # With fewer warps, sm_100 would rotate in tensor memory, which crashes Triton 3.6.
        warps = 16 if self._target.architecture == "sm_100" else max(4, self._width // 32)
        options = {"num_warps": warps, "num_stages": 1}
        launches = [
            Launch(guess_scales, heads, (*shared, self._recipe), options),
            Launch(code_heads, programs, (*shared, disguised(0), self._recipe), options),
            Launch(code_heads, programs, (*shared, disguised(1), self._recipe), options),
        ]
        descales = scales[6:, :heads].unflatten(1, (len(like), -1)).unbind()
        return Held([x.view(torch.float8_e4m3fn) for x in codes], list(descales)), launches

    def trial(self, problem: Problem) -> Trial:
        """One value is far above the sample, so its head is coded twice."""
        keys = trials.KEYS if problem.right is None or problem.bottom_right else trials.QUERIES
        small = trials.small_call(problem, trials.QUERIES, keys, "fp8")
        if small.value.descale is None:
            small.value.data[0, 0, 1, 0] = 300
        plan = FlashPlan(small, self._target, self._kernel)
        held, launches = plan.coding(small)

        def fault() -> str | None:
            try:
                return trials.fault_in(small, plan.run(held))
            except KernelError as failure:
                return str(failure)

        return Trial(launches, fault, held.codes[2].view(torch.uint8))

    def load(self, problem: Problem) -> None:
        if not self.launcher.is_loaded:
            partner = f"{self._kernel.name} {self._kernel.version} {self._options['causal']}"
            self.launcher.load(
                self.coding(problem)[1], functools.partial(self.trial, problem), partner
            )

    def pack(self, problem: Problem) -> Held:
        self.load(problem)
        held, launches = self.coding(problem)
        self.launcher(*launches)
        return held

    def run(self, held: Held) -> Tensors:
        descales = dict(zip(("q_descale", "k_descale", "v_descale"), held.descales, strict=True))
        try:
            result = self._kernel.function(*held.codes, **self._options, **descales)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Such as that of a build without FP8.
            raise KernelError(f"{self._kernel.name} raised {error!r}") from error
        out = result[0] if isinstance(result, tuple) else result
        return self._outputs.adopt(out[..., : self._outputs.shape[3]].transpose(1, 2), None)


_plans = Plans[FlashPlan]()


def plan_for(problem: Problem, target: Target, kernel: Kernel) -> FlashPlan:
    key = target, kernel, problem.scale, *outline_of(problem)
    return _plans.get(key) or _plans.add(key, FlashPlan(problem, target, kernel))
