"""attn8 eval images: any diffusers pipeline."""

import inspect
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attn8.hosts.modules import roots
from attn8.measure.arms import DTYPES
from attn8.measure.hub import load_pretrained, quieten_transformers
from attn8.measure.media import as_png
from attn8.quality.image_metrics import as_image, load_metrics
from attn8.quality.prompts import load_prompts
from attn8.quality.runner import Settings, Task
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


def images_task(settings: Settings, generation: Generation, folder: Path) -> Task:
    if generation.debug_prompt is not None and (generation.prompts or generation.num_prompts):
        raise ValueError("--debug-prompt is the only prompt; leave out --prompts and --num-prompts")
    given = load_prompts(generation.prompts) if generation.prompts else None
    pipeline = _load_pipeline(settings, generation)
    takes = inspect.signature(pipeline.__call__).parameters
    options = _call_options(settings.model, generation, takes)
    prompts = _choose_prompts(generation, given, "prompt" in takes)
    metrics, missing = load_metrics()

    def run(index: int) -> Any:
        prompt = {"prompt": prompts[index]} if "prompt" in takes else {}
        generator = torch.Generator().manual_seed(generation.seed + index)
        pixels = pipeline(**prompt, **options, generator=generator, output_type="np").images[0]
        return np.broadcast_to(np.asarray(pixels, np.float32), (*pixels.shape[:2], 3))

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
        pipeline,
        prompts,
        int,
        run,
        score,
        list(metrics),
        keep,
        missing,
        is_compiled=generation.compile,
    )


def _load_pipeline(settings: Settings, generation: Generation) -> Any:
    import diffusers

    quieten_transformers()
    diffusers.utils.logging.set_verbosity_error()
    diffusers.utils.logging.disable_progress_bar()
    pipeline = load_pretrained(
        diffusers.DiffusionPipeline.from_pretrained,
        settings.model,
        dtype=DTYPES[settings.dtype],
    ).to(settings.device)
    pipeline.set_progress_bar_config(disable=True)
    if generation.fuse_rope and not generation.compile:
        raise ValueError("--fuse-rope works on the compiled graph; add --compile")
    if generation.compile:
        for model in roots(pipeline).values():
            model.compile(backend=_fuse_attn8_calls_only if generation.fuse_rope else "inductor")
    return pipeline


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


def _choose_prompts(
    generation: Generation, given: list[str] | None, conditional: bool
) -> list[str]:
    if not conditional:
        if given or generation.debug_prompt is not None:
            raise ValueError(
                "this pipeline takes no prompt; use --num-prompts for the number of seeds"
            )
        return [
            f"seed {generation.seed + i}"
            for i in range(generation.num_prompts or _UNCONDITIONAL_IMAGES)
        ]
    if generation.debug_prompt is not None:
        return [generation.debug_prompt]
    prompts = given or load_prompts("drawbench")
    if (generation.num_prompts or 0) > len(prompts):
        raise ValueError(
            f"--num-prompts {generation.num_prompts} is more than the {len(prompts)} there are"
        )
    return prompts[: generation.num_prompts]
