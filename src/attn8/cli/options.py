"""The options that several commands take, so that each is spelled one way."""

from typing import Annotated

from typer import Option

MODEL_HELP = "A hub name or a folder."

Model = Annotated[str, Option(help=MODEL_HELP)]
ModelOption = Annotated[str | None, Option("--model", help="In place of MODEL.")]
Length = Annotated[
    int | None,
    Option(
        "--length", "--input-length", "--size", min=1, max=2**24, help="Tokens, or pixels a side."
    ),
]
Batch = Annotated[int, Option("--batch", "--batch-size", min=1, max=4096)]
Steps = Annotated[int | None, Option("--steps", "--num_inference_steps", min=1)]
Warmup = Annotated[int, Option("--warmup", "--warmup-iters", "--warmup_iters", min=0)]
Dtype = Annotated[str, Option(help="float32, bfloat16 or float16.")]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N.")]
Threads = Annotated[int | None, Option(min=1, max=1024, help="Of torch and attn8.")]
Baseline = Annotated[str, Option(help="An arm, such as sdpa.")]
Tests = Annotated[list[str] | None, Option("--test", help="An arm to compare. May be repeated.")]
Tolerance = Annotated[
    float | None, Option(help="Adds the arm tolerance=X: sparse, within this error in each head.")
]
Convolutions = Annotated[
    bool, Option("--convolutions", help="Convolutions in 8 bits too, and a pipeline's VAE.")
]
Fresh = Annotated[bool, Option("--fresh", help="Replace whatever is at --out.")]


def model_and_rest(option: str | None, arguments: list[str]) -> tuple[str, list[str]]:
    """The model is the first argument, unless --model names it."""
    name, *rest = [option] * (option is not None) + arguments or [None]
    if name is None:
        raise ValueError("name a model: a hub name or a folder")
    return name, rest  # type: ignore[return-value]
