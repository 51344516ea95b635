"""The launches of one call. What depends only on its outline is worked out once."""

import functools
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from attn8.backends.protocol import KernelError, Packed, Tensors, warn_once
from attn8.backends.triton import inputs, tile_maps, trials
from attn8.backends.triton.compiled import Launch, Plans, Trial, constants
from attn8.backends.triton.kernels.arguments import (
    TILE,
    WORD,
    Extent,
    Loop,
    Recipe,
    Source,
    Strided,
    count_of,
)
from attn8.backends.triton.kernels.flash import attend
from attn8.backends.triton.kernels.masks import survey_mask
from attn8.backends.triton.kernels.pack import pack as pack_codes
from attn8.backends.triton.kernels.statistics import take_statistics
from attn8.backends.triton.launcher import Launcher
from attn8.backends.triton.tiles import CHIPS, Target, schedule_for
from attn8.backends.triton.workspace import lay_out, precision_for, recipe_for
from attn8.spec.problem import OPTIONS, Problem, compact

_MOST_CHANNELS = 128  # Of the values, for one program: more sums would not fit the registers.


class Held(NamedTuple):
    """What attend reads. None of it is the caller's Q, K or V."""

    workspace: torch.Tensor
    extent: Extent
    mask: Strided | None
    survey: Strided | None
    sinks: torch.Tensor | None


class AttentionPlan:
    def __init__(self, problem: Problem, target: Target, recipe: Recipe | None = None) -> None:
        self.recipe = recipe = recipe or recipe_for(problem, target)
        self.outputs, self._softcap = problem.outputs, problem.softcap
        extent, offsets = inputs.extent(problem), problem.query_offsets
        # A plan outlives its call, so it keeps no tensor.
        self._extent = extent if offsets is None else None
        self._target, is_split = target, _suits_hoppers_kernel(problem, recipe, target)
        sequences = len(problem.query.data) if offsets is None else len(offsets) - 1
        self.layout, self.nbytes = lay_out(recipe, extent, sequences, is_split)
        self._heads = sequences * extent.key_heads
        self._slots = extent.key_heads * extent.group * count_of(extent.queries.slots)
        self._tiles = extent.key_heads * count_of(extent.keys.slots)

        chip, mask = CHIPS[target.architecture], problem.mask
        schedule = schedule_for(target, recipe.width, recipe.value_width)
        self.loop = loop = Loop(
            rows=schedule.tile.queries,
            channels=min(recipe.value_width, _MOST_CHANNELS),
            strip=min(recipe.value_width, _MOST_CHANNELS // 2),
            threads=chip.lanes * schedule.tile.warps,
            stages=schedule.tile.stages,
            careful_stages=1 if recipe.planes == 2 or recipe.width > 128 else schedule.tile.stages,
            banded=problem.left is not None or problem.right is not None,
            mask_has_rows=mask is not None and compact(mask).shape[2] > 1,
            has_ptx=target.architecture.startswith("sm_") and not target.interpreted,
            lists_lean_tiles=is_split,
            biased_products=not chip.copies_tiles,
        )
        self._maps: list[tile_maps.TileMap | None] = [None, None]
        if is_split:
            self._hopper_maps = tile_maps.for_hopper(recipe, self.layout, self.nbytes)
        elif chip.copies_tiles and recipe.score_format != "none":
            self._maps = tile_maps.for_lean_loop(recipe, loop, self.nbytes)
        self._sources = None
        if not (problem.quantized or any(x.data.is_neg() for x in problem.operands)):
            self._sources = [inputs.source(x)[1:] for x in problem.operands]
        self._out = (*self.outputs.strides, self.outputs.shape[3])
        self._constants = constants(recipe), constants(loop)
        self._packing = {"num_warps": schedule.packing_warps, "num_stages": 1}
        self._attending = schedule.options
        self.launcher = Launcher(problem.device, target.interpreted)

    def packing(self, problem: Problem) -> tuple[Held, list[Launch]]:
        workspace = torch.empty(self.nbytes, dtype=torch.int8, device=self.outputs.device)
        extent = self._extent or inputs.extent(problem)
        shared = workspace, self.layout, extent, *self._read(problem), *inputs.rotary(problem)
        recipe = self._constants[0]
        seen, sample = inputs.mask_summary(problem)
        programs = self._tiles + self._slots
        launches = [
            Launch(take_statistics, self._heads, (*shared, sample, recipe), self._packing),
            Launch(pack_codes, programs, (*shared, seen, problem.scale, recipe), self._packing),
        ]
        mask = survey = None
        if problem.mask is not None:
            mask, survey, surveying = self._surveying(compact(problem.mask), problem)
            launches.append(surveying)
        return Held(workspace, extent, mask, survey, inputs.sinks(problem)), launches

    def _read(self, problem: Problem) -> list[Source]:
        if self._sources is None:
            return [inputs.source(x) for x in problem.operands]
        query, key, value = self._sources
        return [
            Source(problem.query.data, *query),
            Source(problem.key.data, *key),
            Source(problem.value.data, *value),
        ]

    def _surveying(self, given: torch.Tensor, problem: Problem) -> tuple[Strided, Strided, Launch]:
        batch, heads, rows, _ = given.shape
        slots, tiles = -(-rows // TILE.value), -(-problem.keys // TILE.value)

        def per_tile(count: int, dtype: torch.dtype) -> Strided:
            return inputs.strided(given.new_empty(batch, heads, slots, tiles * count, dtype=dtype))

        mask, survey = inputs.strided(given), per_tile(2, torch.float32)
        words = TILE.value * TILE.value // WORD.value
        bits = per_tile(words, torch.int32) if given.dtype == torch.bool else None
        arguments = mask, survey, bits, self._extent, heads, self._constants[1].mask_has_rows
        launch = Launch(survey_mask, batch * heads * slots * tiles, arguments, {"num_warps": 8})
        return bits or mask, survey, launch

    def attending(self, held: Held) -> tuple[Tensors, list[Launch]]:
        (out, lse), is_launched = self.outputs.allocate(), self.launcher.has_binaries
        shared, to = (held.workspace, self.layout, held.extent), Source(out, *self._out)
        own_lse = lse if self.outputs.with_lse else None
        if self.loop.lists_lean_tiles and own_lse is None:
            own_lse = lse.new_empty(self.outputs.shape[:3])
        maps = [x and x.of(held.workspace, is_launched) for x in self._maps]
        options = held.mask, held.survey, self._softcap, held.sinks
        arguments = (*shared, *maps, *options, to, own_lse, *self._constants)
        parts = TILE.value // self.loop.rows * (self.recipe.value_width // self.loop.channels)
        launches = [Launch(attend, self._slots * parts, arguments, self._attending)]
        if self.loop.lists_lean_tiles:
            from attn8.backends.triton.kernels.hopper import attend_on_hopper

            maps = [x and x.of(held.workspace, is_launched) for x in self._hopper_maps]
            arguments = (*shared, *maps, to, own_lse, self._constants[0])
            programs = min(self._slots, self._target.cores)
            launches.append(Launch(attend_on_hopper, programs, arguments, {"num_warps": 4}))
        return (out, lse), launches

    def launches(self, problem: Problem) -> tuple[Tensors, list[Launch]]:
        held, packing = self.packing(problem)
        result, attending = self.attending(held)
        return result, packing + attending

    def trial(self, problem: Problem) -> Trial:
        """On few cores, so that each takes several turns."""
        is_one_number = problem.queries * problem.head_sizes[1] == 1  # Its strides are 1.
        queries = 1 if is_one_number else trials.QUERIES
        keys = trials.KEYS_ON_HOPPER if self.loop.lists_lean_tiles else trials.KEYS
        small = trials.small_call(problem, queries, keys, precision_for(problem, self._target))
        result, launches = AttentionPlan(
            small, self._target._replace(cores=3), self.recipe
        ).launches(small)
        return Trial(launches, lambda: trials.fault_in(small, result), result[0])

    def pack(self, problem: Problem) -> Held:
        held, launches = self.packing(problem)
        self.launcher(*launches)
        return held

    def run(self, held: Held) -> Tensors:
        result, launches = self.attending(held)
        self.launcher(*launches)
        return result


def _suits_hoppers_kernel(problem: Problem, recipe: Recipe, target: Target) -> bool:
    # It merges parts in the output, so each part must be within that dtype's range.
    may_overflow = problem.out_dtype == torch.float16 and recipe.value_dtype != "float16"
    return (
        target.architecture == "sm_90"
        and target.has_gluon
        and recipe.score_format != "none"
        and {recipe.width, recipe.value_width} <= {64, 128}
        and problem.head_sizes[1] % 8 == 0
        and problem.softcap is None
        and not may_overflow
    )


_plans = Plans[AttentionPlan]()


_settings_of = attrgetter(
    *(f"{x}.{field}" for x in ("query", "key", "value") for field in ("data", "descale", "block")),
    *(each.name for each in OPTIONS), "out_dtype", "precision", "query.data.device",
)  # fmt: skip
_PLAIN = frozenset([type(None), bool, int, str, torch.dtype])  # Quicker to tell than a tensor.


def outline_of(problem: Problem) -> list[Any]:
    return [
        x if type(x) in _PLAIN or not isinstance(x, torch.Tensor)
        else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16, x.is_neg())
        for x in _settings_of(problem)
    ]  # fmt: skip


def plan_for(problem: Problem, target: Target) -> AttentionPlan:
    """Its binaries are loaded and proven."""
    key = target, *outline_of(problem)
    return _plans.get(key) or _plans.add(key, _loaded_plan(problem, target))


def _loaded_plan(problem: Problem, target: Target) -> AttentionPlan:
    try:
        plan = AttentionPlan(problem, target)
        plan.launcher.load(plan.launches(problem)[1], functools.partial(plan.trial, problem))
        return plan
    except (KernelError, ImportError, AttributeError) as failure:
        # Gluon is experimental, and changes from one Triton to the next.
        is_lasting = getattr(failure, "is_lasting", True)
        if not (is_lasting and _suits_hoppers_kernel(problem, recipe_for(problem, target), target)):
            raise
        plan = _loaded_plan(problem, target._replace(has_gluon=False))
        warn_once(f"attn8 runs its portable kernel in place of Hopper's: {failure}")
        return plan


def run(problem: Problem, target: Target) -> Tensors:
    plan = plan_for(problem, target)
    result, launches = plan.launches(problem)
    plan.launcher(*launches)
    return result


def pack(problem: Problem, target: Target) -> Packed:
    plan = plan_for(problem, target)
    held = plan.pack(problem)
    return Packed(lambda: plan.run(held), plan.nbytes)
