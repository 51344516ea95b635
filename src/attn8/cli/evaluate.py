from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.progress import Progress
from typer import Argument, Option

from attn8.cli.options import (
    Baseline,
    Batch,
    Device,
    Dtype,
    Fresh,
    Length,
    Model,
    Steps,
    Tests,
    Tolerance,
    Warmup,
)
from attn8.cli.outputs import refuse_overwriting
from attn8.lab.measure.arms import PRECISIONS, check_name, own_options, with_tolerance
from attn8.lab.measure.report import as_text, write_report
from attn8.lab.measure.results import Result, keeping_the_last
from attn8.lab.quality.runner import Settings, Task, evaluate
from attn8.lab.quality.summary import Threshold

app = typer.Typer(help="Measure what low precision does to a model's output.", no_args_is_help=True)

Out = Annotated[
    Path, Option(help="The folder for results.json and report.html. An unfinished run resumes.")
]
FailIf = Annotated[
    list[str] | None, Option(help="Exit with 1 if, say, 'psnr<30' or 'worst_kl>0.01'.")
]
PlanFile = Annotated[str | None, Option(help="A plan, to stand in for the arm auto.")]
Files = Annotated[list[Path] | None, Argument(help="Files or folders.")]


@app.command()
def images(
    model: Annotated[
        str | None, Option(help="By default FLUX.1-schnell, or on a CPU ddpm-cifar10-32.")
    ] = None,
    baseline: Baseline = "sdpa",
    test: Tests = None,
    tolerance: Tolerance = None,
    prompts: Annotated[
        str | None,
        Option(help="drawbench, or a .txt, .csv, .json or .jsonl file of prompts or classes."),
    ] = None,
    num_prompts: Annotated[
        int | None, Option("--num-prompts", "--num_prompts", min=1, max=10**6)
    ] = None,
    debug_prompt: Annotated[str | None, Option("--debug-prompt", "--debug_prompt")] = None,
    steps: Steps = None,
    warmup: Warmup = 1,
    height: Annotated[int | None, Option(min=8)] = None,
    width: Annotated[int | None, Option(min=8)] = None,
    seed: Annotated[int, Option(min=0, max=2**62)] = 0,
    compiled: Annotated[bool, Option("--compile")] = False,
    fuse_rope: Annotated[bool, Option("--fuse-rope")] = False,
    plan: PlanFile = None,
    for_scale: Annotated[
        bool, Option("--for-scale", help="Also run the baseline in bfloat16.")
    ] = False,
    dtype: Annotated[str | None, Option(help="By default bfloat16, or on a CPU float32.")] = None,
    device: Annotated[str | None, Option(help="By default a GPU if there is one.")] = None,
    out: Out = Path("attn8-eval-images"),
    fresh: Fresh = False,
    fail_if: FailIf = None,
) -> None:
    """Generate images with a diffusers pipeline."""
    from attn8.lab.quality.images import Generation, images_task

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    model = model or (
        "google/ddpm-cifar10-32" if device == "cpu" else "black-forest-labs/FLUX.1-schnell"
    )
    dtype = dtype or ("float32" if device == "cpu" else "bfloat16")
    settings = Settings(
        model, baseline, _arms(test, tolerance), dtype, device, warmup, plan, for_scale
    )
    generation = Generation(
        prompts, num_prompts, debug_prompt, steps, height, width, seed, compiled, fuse_rope
    )
    _keep_inputs(out, "images", settings, prompts)
    _run(lambda: images_task(settings, generation, out), settings, out, fresh, fail_if)


@app.command()
def text(
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct",
    file: Annotated[
        Path | None, Option("--input", "--text", help="By default, some of Python's documentation.")
    ] = None,
    dataset: Annotated[str | None, Option(help="NAME or NAME:SUBSET on the hub.")] = None,
    length: Annotated[list[int] | None, Option(help="Tokens in a window. May be repeated.")] = None,
    windows: Annotated[int, Option(min=1, help="Of each length, at most.")] = 2,
    baseline: Baseline = "sdpa",
    test: Tests = None,
    tolerance: Tolerance = None,
    plan: PlanFile = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    warmup: Warmup = 1,
    out: Out = Path("attn8-eval-text"),
    fresh: Fresh = False,
    fail_if: FailIf = None,
) -> None:
    """Perplexity, KL divergence and top-1 agreement of a causal model.

    --test cache8 and --test cache4 measure Attn8Cache, token by token.
    """
    from attn8.lab.quality.text import text_task

    settings = Settings(model, baseline, _arms(test, tolerance), dtype, device, warmup, plan)
    _keep_inputs(out, "text", settings, file)
    _run(
        lambda: text_task(settings, file, dataset, length or [], windows),
        settings,
        out,
        fresh,
        fail_if,
    )


@app.command()
def embeddings(
    file: Annotated[
        Path | None, Argument(help="A text on each line, or a .csv, .json or .jsonl file.")
    ] = None,
    model: Model = "sentence-transformers/all-MiniLM-L6-v2",
    length: Length = None,
    batch: Batch = 16,
    pooling: Annotated[
        str | None, Option(help="mean, cls or last; by default the model's, or else mean.")
    ] = None,
    baseline: Baseline = "sdpa",
    test: Tests = None,
    tolerance: Tolerance = None,
    plan: PlanFile = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    warmup: Warmup = 1,
    out: Out = Path("attn8-eval-embeddings"),
    fresh: Fresh = False,
    fail_if: FailIf = None,
) -> None:
    """Cosine and agreement of nearest neighbours of a text encoder."""
    from attn8.lab.quality.embeddings import embeddings_task

    settings = Settings(model, baseline, _arms(test, tolerance), dtype, device, warmup, plan)
    _keep_inputs(out, "embeddings", settings, file)
    load = partial(embeddings_task, settings, file, length, batch, pooling)
    _run(load, settings, out, fresh, fail_if)


@app.command()
def vision(
    files: Files = None,
    model: Model = "facebook/dinov2-small",
    size: Annotated[
        int | None,
        Option(
            "--length", "--size", min=16, max=4096, help="Pixels a side; by default the model's."
        ),
    ] = None,
    baseline: Baseline = "sdpa",
    test: Tests = None,
    tolerance: Tolerance = None,
    plan: PlanFile = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    warmup: Warmup = 1,
    out: Out = Path("attn8-eval-vision"),
    fresh: Fresh = False,
    fail_if: FailIf = None,
) -> None:
    """Top-1 agreement or embedding cosine on images."""
    from attn8.lab.quality.vision import vision_task

    settings = Settings(model, baseline, _arms(test, tolerance), dtype, device, warmup, plan)
    _keep_inputs(out, "vision", settings, *(files or []))
    _run(lambda: vision_task(settings, files or [], size), settings, out, fresh, fail_if)


@app.command()
def speech(
    files: Files = None,
    model: Model = "openai/whisper-tiny",
    baseline: Baseline = "sdpa",
    test: Tests = None,
    tolerance: Tolerance = None,
    plan: PlanFile = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    warmup: Warmup = 1,
    out: Out = Path("attn8-eval-speech"),
    fresh: Fresh = False,
    fail_if: FailIf = None,
) -> None:
    """The word error rate of Whisper or a CTC model, against the baseline's transcript."""
    from attn8.lab.quality.speech import speech_task

    settings = Settings(model, baseline, _arms(test, tolerance), dtype, device, warmup, plan)
    _keep_inputs(out, "speech", settings, *(files or []))
    _run(lambda: speech_task(settings, files or []), settings, out, fresh, fail_if)


@app.command()
def layers(
    model: Model = "facebook/dinov2-small",
    file: Annotated[Path | None, Option("--input", help="An image, text or sound file.")] = None,
    length: Length = None,
    test: Tests = None,
    tolerance: Tolerance = None,
    save_plan: Annotated[
        Path | None, Option(help="Also calibrate, and save the plan here.")
    ] = None,
    budget: Annotated[
        float | None, Option(min=0, help="The plan's largest error: 0.02, or the tolerance.")
    ] = None,
    dtype: Dtype = "float32",
    device: Device = "cpu",
    out: Out = Path("attn8-eval-layers"),
    fresh: Fresh = False,
    fail_if: FailIf = None,
) -> None:
    """Each attention layer's error under each precision."""
    from attn8.lab.quality.layers import evaluate_layers

    tests = with_tolerance(test or list(PRECISIONS), tolerance)
    for precision in tests:
        if list(own_options(precision) or ()) != ["tolerance"]:
            check_name("precision", precision, PRECISIONS)
    settings = Settings(model, "sdpa", tests, dtype, device)
    _keep_inputs(out, "layers", settings, file)
    refuse_overwriting([save_plan], [model, file])
    thresholds = [Threshold(each) for each in fail_if or []]
    for threshold in thresholds:
        threshold.check_metric(["error_percent", "cosine", "sqnr_db"])
    with Progress(transient=True) as progress:
        progress.add_task("Measuring layers", total=None)
        path = out / "results.json"
        result = keeping_the_last(
            _if_default(out, "layers"),
            lambda: evaluate_layers(
                settings, file, length, path, fresh, save_plan, budget, tolerance
            ),
        )
    _finish(result, out, thresholds)


def _if_default(out: Path, kind: str) -> Path | None:
    return out if out == Path(f"attn8-eval-{kind}") else None


def _keep_inputs(out: Path, kind: str, settings: Settings, *inputs: Path | str | None) -> None:
    written = [out / name for name in ("results.json", "report.html", "items.csv")]
    is_default = _if_default(out, kind) is not None
    refuse_overwriting(written, [settings.model, settings.plan, *inputs], is_default)


def _arms(tests: list[str] | None, tolerance: float | None) -> list[str]:
    return with_tolerance(tests or ["auto"], tolerance)


def _run(
    load: Callable[[], Task], settings: Settings, out: Path, fresh: bool, fail_if: Any
) -> None:
    thresholds = [Threshold(each) for each in fail_if or []]
    task = load()
    for note in task.notes:
        print(note, flush=True)
    for threshold in thresholds:
        threshold.check_metric(task.metrics)
    try:
        with Progress(transient=True) as progress:
            bar = progress.add_task(f"Evaluating {task.kind}", total=len(task.items))
            advance = partial(progress.advance, bar)
            run = partial(evaluate, task, settings, out / "results.json", fresh, advance)
            result = keeping_the_last(_if_default(out, task.kind), run)
    except KeyboardInterrupt:
        print(f"Interrupted. Finished items are in {out}; the same command resumes.")
        raise typer.Exit(130) from None
    _finish(result, out, thresholds)


def _finish(result: Result, out: Path, thresholds: list[Threshold]) -> None:
    from attn8.lab.quality.reports import report_of

    report = report_of(result, out)
    print(as_text(report))
    write_report(report, out / "report.html")
    write_report(report, out / "items.csv")
    print(f"Saved {out / 'report.html'}")
    if not report.summary.rows:
        raise ValueError("no input could be read")
    failures = [failure for threshold in thresholds for failure in threshold.failures(result)]
    for failure in failures:
        print(failure)
    if failures:
        raise typer.Exit(1)
