"""attn8 eval images: any diffusers pipeline."""

import inspect
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attn8.hosts.modules import roots
from attn8.lab.measure.media import as_png
from attn8.lab.measure.models import load_pipeline
from attn8.lab.quality.image_metrics import as_image, load_metrics
from attn8.lab.quality.prompts import load_prompts
from attn8.lab.quality.runner import Settings, Task
from attn8.spec.files import write_atomically
from attn8.torch_private import compile_with_inductor

_UNCONDITIONAL_IMAGES, _UNCONDITIONAL_STEPS = 4, 25


@dataclass
class Generation:
    prompts: str | None = None
    num_prompts: int | None = None
    debug_prompt: str | None = None
    steps: int | None = None
    height: int | None = None
    width: int | None = None
    seed: int = 0
    compile: bool = False
    fuse_rope: bool = False


class Painter:
    """A pipeline that takes prompts, or classes, or neither."""

    def __init__(self, name: str, dtype: str, device: str, generation: Generation) -> None:
        self.pipeline = load_pipeline(name, dtype, device)
        self._takes = takes = inspect.signature(self.pipeline.__call__).parameters
        self.takes_prompts, self._takes_classes = "prompt" in takes, "class_labels" in takes
        self._options, self._seed = _call_options(name, generation, takes), generation.seed
        self._classes = {x.lower(): i for x, i in getattr(self.pipeline, "labels", {}).items()}
        config = getattr(next(iter(roots(self.pipeline).values())), "config", {})
        self._class_count = config.get("num_embeds_ada_norm") or config.get("num_class_embeds") or 0
        self._takes_classes &= self._class_count > 0
        open_ended = (x for x in takes.values() if x.kind is x.POSITIONAL_OR_KEYWORD)
        for x in open_ended:
            if x.default is x.empty and x.name not in ("prompt", "class_labels"):
                raise ValueError(f"{name} needs {x.name!r}; call attn8.check with your own job")

    def usual(self, count: int) -> list[str]:
        """For a pipeline that takes no prompt: evenly spaced classes, or else seeds."""
        if not self._takes_classes:
            return [f"seed {self._seed + i}" for i in range(count)]
        known = sorted({*self._classes.values()}) or range(self._class_count)
        return [f"class {known[i * len(known) // count]}" for i in range(count)]

    def checked(self, prompts: list[str]) -> list[str]:
        if not (self.takes_prompts or self._takes_classes):
            raise ValueError("this pipeline takes no prompt; give none")
        for prompt in () if self.takes_prompts else prompts:
            self._class_of(prompt)
        return prompts

    def _class_of(self, prompt: str) -> int:
        name = prompt.strip().lower()
        if (number := name.removeprefix("class ")).isdecimal() and int(number) < self._class_count:
            return int(number)
        if name not in self._classes:
            such = f", or a name such as {next(iter(self._classes))!r}" if self._classes else ""
            raise ValueError(
                f"this pipeline takes classes, and {prompt!r} is none; "
                f"give a number below {self._class_count}{such}"
            )
        return int(self._classes[name])

    def paint(self, prompts: list[str], index: int) -> Any:
        """The pixels of a batch. Each index has its own seed."""
        given: dict[str, Any] = {"batch_size": len(prompts)} if "batch_size" in self._takes else {}
        if self.takes_prompts:
            given = {"prompt": prompts}
        elif self._takes_classes:
            given["class_labels"] = [self._class_of(x) for x in prompts]
        generator = torch.Generator().manual_seed(self._seed + index)
        out = self.pipeline(**given, **self._options, generator=generator, output_type="np")
        return np.asarray(out[0], np.float32)


def images_task(settings: Settings, generation: Generation, folder: Path) -> Task:
    if generation.debug_prompt is not None and (generation.prompts or generation.num_prompts):
        raise ValueError("--debug-prompt is the only prompt; leave out --prompts and --num-prompts")
    if generation.fuse_rope and not generation.compile:
        raise ValueError("--fuse-rope works on the compiled graph; add --compile")
    given = load_prompts(generation.prompts) if generation.prompts else None
    painter = Painter(settings.model, settings.dtype, settings.device, generation)
    for model in roots(painter.pipeline).values() if generation.compile else ():
        model.compile(backend=_fuse_attn8_calls_only if generation.fuse_rope else "inductor")
    prompts = _choose_prompts(generation, given, painter)
    metrics, missing = load_metrics()

    def run(index: int) -> Any:
        (pixels,) = painter.paint([prompts[index]], index)
        return np.broadcast_to(pixels, (*pixels.shape[:2], 3))

    def score(got: Any, want: Any) -> dict[str, float]:
        finite = np.isfinite(got).all() and np.isfinite(want).all()
        return {name: metric(got, want) if finite else math.nan for name, metric in metrics.items()}

    def keep(index: int, arm: str, pixels: Any) -> dict[str, Any]:
        name = f"images/{index:04}-{arm.replace(' ', '-')}.png"
        write_atomically(folder / name, as_png(as_image(pixels)))
        fault = (
            "NaN image"
            if not np.isfinite(pixels).all()
            else "black image"
            if pixels.max() < 2 / 255
            else None
        )
        return {"image": name, "fault": fault}

    return Task(
        "images",
        asdict(generation),
        painter.pipeline,
        prompts,
        int,
        run,
        score,
        list(metrics),
        keep,
        missing,
        is_compiled=generation.compile,
    )


def _fuse_attn8_calls_only(graph: Any, example_inputs: Any) -> Any:
    """The backend "attn8" would also take over the baseline's SDPA."""
    from attn8.graph.compiler import rewrite

    rewrite(graph, take_over_sdpa=False)
    return compile_with_inductor(graph, example_inputs)


def _call_options(model: str, generation: Generation, takes: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if "schnell" in model.lower():  # Distilled to four steps without guidance.
        options = {"num_inference_steps": 4, "guidance_scale": 0.0}
    elif "prompt" not in takes:
        options = {"num_inference_steps": _UNCONDITIONAL_STEPS}
    given = {
        "num_inference_steps": generation.steps,
        "height": generation.height,
        "width": generation.width,
    }
    for name, setting in given.items():
        if setting is not None and name not in takes:
            raise ValueError(f"{model} takes no {name}; leave that option out")
        if setting is not None:
            options[name] = setting
    return {name: setting for name, setting in options.items() if name in takes}


def _choose_prompts(generation: Generation, given: list[str] | None, painter: Painter) -> list[str]:
    if generation.debug_prompt is not None:
        return painter.checked([generation.debug_prompt])
    if not (given or painter.takes_prompts):
        return painter.usual(generation.num_prompts or _UNCONDITIONAL_IMAGES)
    prompts = given or load_prompts("drawbench")
    if (generation.num_prompts or 0) > len(prompts):
        raise ValueError(
            f"--num-prompts {generation.num_prompts} is more than the {len(prompts)} there are"
        )
    return painter.checked(prompts[: generation.num_prompts])
