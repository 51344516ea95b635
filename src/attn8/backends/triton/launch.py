"""The launches of one call. What depends only on its outline is worked out once."""

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from attn8.backends.protocol import Packed, Tensors
from attn8.backends.triton import inputs
from attn8.backends.triton.compiled import Launch, Launcher, constants
from attn8.backends.triton.kernels.arguments import TILE, Extent, Loop, Source, Strided, count_of
from attn8.backends.triton.kernels.flash import attend
from attn8.backends.triton.kernels.masks import WORD, survey_mask
from attn8.backends.triton.kernels.pack import pack as pack_codes
from attn8.backends.triton.kernels.statistics import take_statistics
from attn8.backends.triton.tiles import CHIPS, Target, schedule_for
from attn8.backends.triton.workspace import lay_out, recipe_for
from attn8.spec.problem import OPTIONS, Problem, compact

_MOST_CHANNELS = 128  # Of the values, for one program: more sums would not fit the registers.
_MOST_PLANS = 512


class Held(NamedTuple):
    """What attend reads. None of it is the caller's Q, K or V."""

    workspace: torch.Tensor
    extent: Extent
    mask: Strided | None
    survey: Strided | None
    sinks: torch.Tensor | None


class _TileMap:
    """Sees a whole workspace as rows: of keys, or of a value channel's tokens."""

    def __init__(self, nbytes: int, held_as: str, rows: int, columns: int) -> None:
        self._is_fp8 = held_as != "int8"
        stand_in = torch.empty(0, dtype=torch.int8, device="cpu")
        shape = [nbytes // columns, columns]
        self._fields = vars(TensorDescriptor(stand_in, shape, [columns, 1], [rows, columns]))

    def of(self, workspace: torch.Tensor) -> TensorDescriptor:
        """Skips the constructor, whose checks take as long as a launch."""
        descriptor = TensorDescriptor.__new__(TensorDescriptor)
        base = workspace.view(torch.float8_e4m3fn) if self._is_fp8 else workspace
        descriptor.__dict__ = self._fields | {"base": base}
        return descriptor


class Plan:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.recipe = recipe = recipe_for(problem, target)
        self.outputs, self._softcap = problem.outputs, problem.softcap
        self._extent = extent = inputs.extent(problem)
        offsets = problem.query_offsets
        sequences = len(problem.query.data) if offsets is None else len(offsets) - 1
        self.layout, self.nbytes = lay_out(recipe, extent, sequences)
        self._heads = sequences * extent.key_heads
        self._slots = extent.key_heads * extent.group * count_of(extent.queries.slots)
        self._tiles = extent.key_heads * count_of(extent.keys.slots)

        chip, mask = CHIPS[target.architecture], problem.mask
        schedule = schedule_for(target, recipe.width, recipe.value_width)
        self.loop = loop = Loop(
            rows=schedule.tile.queries,
            channels=min(recipe.value_width, _MOST_CHANNELS),
            threads=chip.lanes * schedule.tile.warps,
            stages=schedule.tile.stages,
            careful_stages=1 if recipe.planes == 2 or recipe.width > 128 else schedule.tile.stages,
            banded=problem.left is not None or problem.right is not None,
            mask_has_rows=mask is not None and compact(mask).shape[2] > 1,
            has_ptx=target.architecture.startswith("sm_") and not target.interpreted,
            biased_products=not chip.copies_tiles,
        )
        self._maps = None
        if chip.copies_tiles and recipe.score_format != "none":
            self._maps = (
                _TileMap(self.nbytes, recipe.score_format, TILE.value, recipe.width),
                _TileMap(self.nbytes, recipe.value_format, loop.channels, TILE.value),
            )
        self._sources = None
        if not (problem.quantized or any(x.data.is_neg() for x in problem.operands)):
            self._sources = [inputs.source(x)[1:] for x in problem.operands]
        self._out = (*inputs.steps(self.outputs.shape, self.outputs.strides), self.outputs.shape[3])
        self._constants = constants(recipe), constants(loop)
        self._packing = {"num_warps": schedule.packing_warps, "num_stages": 1}
        self._attending = schedule.options
        mask_dtype = None if mask is None else mask.dtype
        variant = (target, recipe, loop, mask_dtype, self._softcap is None, offsets is None)
        self.launcher = Launcher(target.interpreted, variant)

    def packing(self, problem: Problem) -> tuple[Held, list[Launch]]:
        workspace = torch.empty(self.nbytes, dtype=torch.int8, device=self.outputs.device)
        extent = self._extent if problem.query_offsets is None else inputs.extent(problem)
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

    def attending(self, held: Held) -> tuple[Tensors, Launch]:
        out, lse = self.outputs.allocate()
        maps = (None, None) if self._maps is None else [x.of(held.workspace) for x in self._maps]
        arguments = (
            held.workspace, self.layout, held.extent, *maps, held.mask, held.survey, self._softcap,
            held.sinks, Source(out, *self._out),
            inputs.strided(lse[..., None]) if self.outputs.with_lse else None, *self._constants,
        )  # fmt: skip
        parts = TILE.value // self.loop.rows * (self.recipe.value_width // self.loop.channels)
        return (out, lse), Launch(attend, self._slots * parts, arguments, self._attending)

    def pack(self, problem: Problem) -> Held:
        held, launches = self.packing(problem)
        self.launcher(*launches)
        return held

    def run(self, held: Held) -> Tensors:
        result, launch = self.attending(held)
        self.launcher(launch)
        return result


_plans: dict[tuple[Any, ...], Plan] = {}


_settings_of = attrgetter(
    *(f"{x}.{field}" for x in ("query", "key", "value") for field in ("data", "descale", "block")),
    *(each.name for each in OPTIONS), "out_dtype", "precision", "query.data.device",
)  # fmt: skip
_PLAIN = frozenset([type(None), bool, int, str, torch.dtype])  # Quicker to tell than a tensor.


def plan_for(problem: Problem, target: Target) -> Plan:
    key = target, *[
        x if type(x) in _PLAIN or not isinstance(x, torch.Tensor)
        else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16, x.is_neg())
        for x in _settings_of(problem)
    ]  # fmt: skip
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = Plan(problem, target)
    return plan


def run(problem: Problem, target: Target) -> Tensors:
    plan = plan_for(problem, target)
    return plan.run(plan.pack(problem))


def pack(problem: Problem, target: Target) -> Packed:
    plan = plan_for(problem, target)
    held = plan.pack(problem)
    if not plan.launcher.has_loaded(attend):  # Later, the inputs will be gone.
        plan.launcher.load(plan.attending(held)[1])
    return Packed(lambda: plan.run(held), plan.nbytes)
