from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import Progress, TextColumn
from typer import Option

from attn8.cli.options import (
    MODEL_HELP,
    Baseline,
    Batch,
    Device,
    Dtype,
    Fresh,
    Length,
    ModelOption,
    Tests,
    Threads,
    Tolerance,
    Warmup,
    model_and_rest,
)
from attn8.cli.outputs import refuse_overwriting

if TYPE_CHECKING:
    from attn8.lab.bench.config import Config

app = typer.Typer(help="Measure speed.", no_args_is_help=True)

Out = Annotated[Path | None, Option(help="The result file. An unfinished one is resumed.")]
Backend = Annotated[
    str | None, Option(help="Force attn8's backend, even where it would fall back.")
]
Processes = Annotated[int, Option(help="Fresh processes for each arm.")]
Timeout = Annotated[float, Option(help="Seconds that a worker may take to answer.")]


@app.command()
def kernel(
    shape: Annotated[list[str] | None, Option(help="B,H,L,S,D. May be repeated.")] = None,
    preset: Annotated[
        list[str] | None,
        Option(
            help="vit, bert, dinov2, whisper, flux, video-vae, llm-prefill, decode or block-scale."
        ),
    ] = None,
    activations: Annotated[
        str | None, Option(help="A model whose Q, K and V to use: Gaussians have nothing to skip.")
    ] = None,
    layer: Annotated[
        int | None, Option(min=0, help="Of that model; by default its middle.")
    ] = None,
    length: Length = None,
    baseline: Baseline = "sdpa",
    test: Tests = None,
    tolerance: Tolerance = None,
    dtype: Dtype = "float32",
    causal: Annotated[bool, Option("--causal")] = False,
    mask: Annotated[str, Option(help="none, padding, dense or additive.")] = "none",
    kv_heads: int | None = None,
    threads: Threads = None,
    device: Device = "cpu",
    prepared: Annotated[
        bool, Option("--prepared", help="Leave quantizing out of attn8's time.")
    ] = False,
    backend: Backend = None,
    processes: Processes = 5,
    seconds: Annotated[float, Option(help="Of samples in each process.")] = 0.5,
    timeout: Timeout = 600,
    out: Out = None,
    fresh: Fresh = False,
) -> None:
    """Time attention alone, beside its error."""
    from attn8.lab.bench.config import checked_config
    from attn8.lab.bench.kernel import describe_activations
    from attn8.lab.measure.arms import with_tolerance

    shared = _given(
        dtype=dtype, causal=causal, mask=mask, kv_heads=kv_heads, threads=threads, device=device,
        prepared=prepared, backend=backend, activations=activations, layer=layer, length=length,
    )  # fmt: skip
    tables = [{"shape": each} for each in shape or []] + [{"preset": each} for each in preset or []]
    if activations is not None:
        if tables or causal or kv_heads:
            raise ValueError("--activations sets the shape, the key heads and causality")
        tables = [describe_activations(activations, layer, length)]
    config = checked_config(
        {
            "baseline": baseline,
            "tests": with_tolerance(test or ["auto", "int16"], tolerance),
            "processes": processes,
            "seconds": seconds,
            "timeout": timeout,
            "kernel": [table | shared for table in tables or [{"preset": "dinov2"}]],
        }
    )
    _refuse_invalid(config)
    _run(config, out, fresh)


@app.command()
def model(
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    model: ModelOption = None,
    baseline: Baseline = "sdpa",
    test: Tests = None,
    tolerance: Tolerance = None,
    batch: Batch = 1,
    length: Length = None,
    generate: Annotated[int, Option(help="Tokens to generate; 0 for one forward pass.")] = 0,
    dtype: Dtype = "float32",
    compile_mode: Annotated[
        str, Option("--compile", help="none, default, reduce-overhead or max-autotune.")
    ] = "none",
    hub_kernels: bool = False,
    warmup: Warmup = 1,
    iterations: int = 3,
    threads: Threads = None,
    device: Device = "cpu",
    backend: Backend = None,
    processes: Processes = 3,
    interleave: Annotated[
        bool, Option(help="Off holds one arm's model in memory at a time.")
    ] = True,
    timeout: Timeout = 600,
    out: Out = None,
    fresh: Fresh = False,
) -> None:
    """Time a transformers model; by default with auto, linear and the installed runtimes."""
    from attn8.lab.bench.config import ModelCase, checked_config
    from attn8.lab.bench.model import installed_peers
    from attn8.lab.measure.arms import with_tolerance

    name, others = model_and_rest(model, [name] if name else [])
    if others:
        raise ValueError("name the model once: as MODEL or with --model")
    tests = with_tolerance(test or ["auto", "linear"], tolerance)
    table = _given(
        name=name, batch=batch, length=length, generate=generate, dtype=dtype, compile=compile_mode,
        hub_kernels=hub_kernels, warmup=warmup, iterations=iterations, threads=threads,
        device=device, backend=backend, real_input=any("tolerance=" in arm for arm in tests),
    )  # fmt: skip
    config = checked_config(
        {
            "baseline": baseline,
            "tests": tests,
            "processes": processes,
            "timeout": timeout,
            "interleave": interleave,
            "model": [table],
        }
    )
    (case,) = config.cases()
    assert isinstance(case, ModelCase)
    peers = installed_peers(case)  # This also fails early for a model that is not there.
    config.tests += [] if test else peers
    _run(config, out, fresh)


@app.command()
def run(
    config: Annotated[Path, typer.Argument(help="A sweep in TOML, or a result to repeat.")],
    out: Annotated[
        Path | None, Option(help="By default the config's name with .result.json.")
    ] = None,
    fresh: Fresh = False,
) -> None:
    """Run a sweep, or resume one."""
    from attn8.lab.bench.config import load_config

    loaded, path = load_config(config), out or config.with_suffix(".result.json")
    if fresh or not _is_unfinished(config):
        refuse_overwriting([path], [config])
    _run(loaded, path, fresh, out is None)


def _is_unfinished(path: Path) -> bool:
    """Such a result may be resumed in place."""
    from attn8.lab.measure.results import load_result

    try:
        return not load_result(path).get("complete")
    except ValueError:
        return False


def _given(**settings: Any) -> dict[str, Any]:
    return {name: x for name, x in settings.items() if x is not None and x is not False}


def _refuse_invalid(config: "Config") -> None:
    for case in config.cases():
        if reason := case.why_invalid():
            raise ValueError(reason)


def _run(config: "Config", out: Path | None, fresh: bool, is_default: bool = False) -> None:
    from attn8.lab.bench import runner, summary
    from attn8.lab.measure.report import as_text
    from attn8.lab.measure.results import keeping_the_last

    models = [getattr(x, "name", None) or getattr(x, "activations", None) for x in config.cases()]
    refuse_overwriting([out], models, is_default)
    columns = TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:]
    try:
        with Progress(*columns, transient=True) as progress:
            task = progress.add_task("starting", total=len(config.cases()) * config.processes)

            def advance(label: str) -> None:
                progress.update(task, description=label, advance=1)

            place = out if is_default else None
            result = keeping_the_last(place, lambda: runner.run(config, out, fresh, advance))
    except KeyboardInterrupt:
        print(
            f"Interrupted. Finished cases are in {out}; the same command resumes."
            if out
            else "Interrupted."
        )
        raise typer.Exit(130) from None
    print(as_text(summary.report(result)))
    if out is not None:
        print(f"Saved {out}")
    statuses = {cell["status"] for entry in result["entries"] for cell in entry["cells"]}
    if "ok" not in statuses:
        raise typer.Exit(1)
