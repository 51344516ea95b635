import json
from typing import Annotated

import typer

from attn8.lab.measure.environment import describe_environment


def info(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Report versions and backends."""
    found = describe_environment()
    if as_json:
        print(json.dumps(found, indent=2))
        return
    cpu = found["cpu"]
    rows = {
        **{name: version for name, version in found["packages"].items() if version},
        "python": found["python"],
        "cpu": f"{cpu['name']}, {cpu['threads']} threads",
        "cpu kernels built": ", ".join(cpu["built"]) or "none",
        "cpu kernels runnable": ", ".join(cpu["runnable"]) or "none",
        "cpu kernel selected": cpu["selected"],
        **({"missing": cpu["missing"]} if cpu["missing"] else {}),
        "gpus": ", ".join(found["gpus"]) or "none",
    }
    for label, text in rows.items():
        print(f"{label:22}{text}")
