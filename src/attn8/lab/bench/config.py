"""All that is needed to repeat a run."""

import itertools
import math
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BaseModel, Field

from attn8.lab.measure import arms, results
from attn8.spec.files import parse_json, parse_shallow, read_text

MOST_CASES = 1000
MOST_ELEMENTS = 2**33
MOST_OPERATIONS = 10**15
_NAMES = ("preset", "dtype", "device", "backend", "mask", "compile")  # In any letter case.

# Shapes are batch, heads, queries, keys, head size.
PRESETS: dict[str, dict[str, Any]] = {
    "vit": {"shape": "8,12,197,197,64"},
    "bert": {"shape": "1,12,512,512,64"},
    "dinov2": {"shape": "1,6,1370,1370,64"},
    "whisper": {"shape": "1,8,1500,1500,64"},
    "flux": {"shape": "1,2,4608,4608,128"},
    "video-vae": {"shape": "1,8,1797,1797,64"},
    "llm-prefill": {"shape": "1,8,2048,2048,128", "kv_heads": 2, "causal": True},
    "decode": {"shape": "1,32,1,4096,128", "kv_heads": 8},
    "block-scale": {"shape": "16,16,256,1024,128", "kv_heads": 1, "fp8_inputs": True},
}

Count = Annotated[int, Field(ge=1, le=2**24)]
Settings = TypeVar("Settings", bound=BaseModel)


class _Case(BaseModel, extra="forbid", frozen=True):
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    backend: Literal["cpu", "triton", "reference"] | None = None

    def _other_settings(self, *named: str) -> list[str]:
        changed = self.model_dump(exclude_defaults=True, exclude=set(named))
        return [name if x is True else f"{name}={x}" for name, x in changed.items()]


class KernelCase(_Case, frozen=True):
    preset: str | None = None
    shape: str
    kv_heads: Count | None = None
    causal: bool = False
    mask: Literal["none", "padding", "dense", "additive"] = "none"
    prepared: bool = False
    fp8_inputs: bool = False
    # In place of Gaussians: Q, K and V of that layer of this model, which must have the shape.
    activations: str | None = None
    layer: Annotated[int, Field(ge=0)] | None = None
    length: Count | None = None  # Tokens, or pixels a side.

    @pydantic.field_validator("shape")
    @classmethod
    def _check_shape(cls, shape: str) -> str:
        parts = [part.strip() for part in shape.lower().replace("x", ",").split(",")]
        if len(parts) != 5 or not all(part.isdecimal() and int(part) > 0 for part in parts):
            raise ValueError("it needs five positive integers: batch,heads,queries,keys,head size")
        batch, heads, queries, keys, width = map(int, parts)
        if batch * heads * (queries + 2 * keys) * width > MOST_ELEMENTS:
            raise ValueError(f"the limit is {MOST_ELEMENTS:,} elements of Q, K and V")
        if 4 * batch * heads * queries * keys * width > MOST_OPERATIONS:
            raise ValueError(f"the limit is {MOST_OPERATIONS:.0e} operations a call")
        return ",".join(parts)

    @property
    def sizes(self) -> list[int]:
        return [int(part) for part in self.shape.split(",")]

    @property
    def label(self) -> str:
        implied = [
            name
            for name, x in PRESETS.get(self.preset or "", {}).items()
            if getattr(self, name) == x
        ]
        words = [self.preset or "", self.shape, *self._other_settings("preset", "shape", *implied)]
        return " ".join(words).strip()

    def why_invalid(self) -> str | None:
        if self.sizes[1] % (self.kv_heads or 1):
            return f"{self.kv_heads} key heads do not divide {self.sizes[1]} heads"
        if self.activations is None and (self.layer, self.length) != (None, None):
            return "layer and length choose activations; name a model for those"
        if self.activations is not None and self.mask != "none":
            return "activations take no mask"
        if self.causal and self.mask != "none":
            return "not every arm takes a mask and causality together"
        return None


class ModelCase(_Case, frozen=True):
    name: str
    batch: Annotated[int, Field(ge=1, le=4096)] = 1
    length: Count | None = None  # Tokens, or pixels a side.
    generate: Annotated[int, Field(ge=0, le=2**16)] = 0
    compile: Literal["none", "default", "reduce-overhead", "max-autotune"] = "none"
    hub_kernels: bool = False
    real_input: bool | None = None  # A photograph or prose, in place of noise.
    warmup: Annotated[int, Field(ge=0, le=1000)] = 1
    iterations: Annotated[int, Field(ge=1, le=10000)] = 3

    @property
    def label(self) -> str:
        return " ".join([self.name, *self._other_settings("name", "warmup", "iterations")])

    def why_invalid(self) -> str | None:
        return None


Case = KernelCase | ModelCase


class Config(BaseModel, extra="forbid"):
    version: Literal[1] = 1
    baseline: str = "sdpa"
    tests: Annotated[list[str], Field(min_length=1, max_length=32)] = ["auto"]
    processes: Annotated[int, Field(ge=1, le=100)] = 5  # For each arm.
    seconds: Annotated[float, Field(gt=0, le=600)] = 0.5  # Of kernel samples in each process.
    timeout: Annotated[float, Field(gt=0, le=86400)] = 600
    interleave: bool = True
    kernel: list[dict[str, Any]] = []
    model: list[dict[str, Any]] = []

    @pydantic.field_validator("tests", "kernel", "model", mode="before")
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return given if isinstance(given, list) else [given]

    @pydantic.field_validator("baseline", "tests")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        if isinstance(given, str):
            return arms.spelled_here(given)
        return [arms.spelled_here(arm) for arm in given]

    @property
    def arms(self) -> list[str]:
        return [self.baseline, *self.tests]

    def cases(self) -> list[Case]:
        """Every combination of the values that each table lists."""
        tables = [(KernelCase, table) for table in self.kernel] + [
            (ModelCase, table) for table in self.model
        ]
        choices = [{key: _choices(key, x) for key, x in table.items()} for _, table in tables]
        count = sum(math.prod(map(len, table.values())) for table in choices)
        if not 1 <= count <= MOST_CASES:
            raise ValueError(
                f"the [kernel] and [model] tables give {count:,} cases; "
                f"the limit is 1 to {MOST_CASES:,}"
            )
        cases: list[Any] = []
        for (kind, _), table in zip(tables, choices, strict=True):
            for values in itertools.product(*table.values()):
                settings = dict(zip(table, values, strict=True))
                if kind is KernelCase and settings.get("preset") is not None:
                    arms.check_name("preset", settings["preset"], PRESETS)
                    settings = PRESETS[settings["preset"]] | settings
                cases.append(parse(kind, settings))
        return cases


def _choices(key: str, given: Any) -> list[Any]:
    if given == []:
        raise ValueError(f"{key} = [] would drop its whole table; list a value or leave it out")
    if key != "shape" or not isinstance(given, list):
        values = given if isinstance(given, list) else [given]
        return [x.lower() if key in _NAMES and isinstance(x, str) else x for x in values]
    shapes = [given] if isinstance(given[0], int) else given
    return [",".join(map(str, shape)) if isinstance(shape, list) else shape for shape in shapes]


def parse(kind: type[Settings], settings: dict[str, Any]) -> Settings:
    for key in settings:
        arms.check_name("key", key, kind.model_fields)
    try:
        return kind.model_validate(settings)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        given = "" if first["type"] == "missing" else f" = {first['input']!r}"
        raise ValueError(
            f"{first['loc'][0]}{given}: {first['msg'].removeprefix('Value error, ')}"
        ) from None


def checked_config(settings: dict[str, Any]) -> Config:
    config = parse(Config, settings)
    for arm in config.arms:
        arms.known_arm(arm.partition("@")[0], arms.FOR_BENCHMARKS)
    config.cases()
    return config


def load_config(path: Path) -> Config:
    """From TOML, from JSON, or from a result."""
    text = read_text(path)
    try:
        settings = (
            parse_json(text) if text.lstrip()[:1] == "{" else parse_shallow(tomllib.loads, text)
        )
        if settings.get("format") == results.FORMAT:
            result = results.load_result(path)
            if result["kind"] != "bench":
                raise ValueError(f"it is the result of attn8 {result['kind']}, not of a benchmark")
            settings = result["config"]
        return checked_config(settings)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
