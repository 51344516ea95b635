"""The result file that benchmarks and evaluations share."""

import hashlib
import itertools
import json
import math
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from attn8.lab.measure.environment import describe_environment
from attn8.spec.files import read_versioned_json, write_atomically
from attn8.stored.formats import VERSIONS

FORMAT, VERSION = "attn8-result", VERSIONS["result"]
Result = dict[str, Any]


def load_result(path: Path) -> Result:
    result = read_versioned_json(path, FORMAT, VERSION)
    for key, kind in (("kind", str), ("config", dict), ("environment", dict), ("entries", list)):
        if not isinstance(result.get(key), kind):
            raise ValueError(f"{path} is damaged: it has no {key!r}")
    return result


def save_result(result: Result, path: Path | None) -> None:
    if path is not None:
        write_atomically(path, json.dumps(_finite(result), indent=1) + "\n")


class FinishedError(ValueError):
    """The path holds the finished result of another run."""


def open_result(
    kind: str, config: dict[str, Any], path: Path | None, fresh: bool,
    sources: dict[str, str] | None = None,
) -> Result:  # fmt: skip
    """The unfinished result of the same run, or else a new one.

    A run is its config, its machine, and `sources`: digests of its models and inputs, by name.
    Unless `fresh` is set, only a finished result of the same run is replaced.
    """
    digest = hashlib.sha256(json.dumps([kind, config], sort_keys=True).encode()).hexdigest()[:16]
    environment, sources = describe_environment(), sources or {}
    if path is not None and path.exists() and path.stat().st_size and not fresh:
        remedy = "choose another --out, or replace it with --fresh"
        try:
            old = load_result(path)
        except ValueError as error:
            raise ValueError(f"{error}; {remedy}") from None
        change = _change_since(old, digest, environment, sources)
        if change and old["entries"]:
            if old.get("complete"):
                raise FinishedError(f"{path} holds a finished run of {change}; {remedy}")
            raise ValueError(f"{path} holds an unfinished run of {change}; {remedy}")
        if old["entries"] and not old.get("complete"):
            return old | {"sources": sources}
    result = {
        "format": FORMAT,
        "version": VERSION,
        "kind": kind,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "complete": False,
        "config": config,
        "config_hash": digest,
        "environment": environment,
        "sources": sources,
        "entries": [],
    }
    if path is not None and not path.exists():
        save_result(result, path)  # A path that cannot be written fails now, not after the work.
    return result


def _change_since(
    old: Result, digest: str, environment: dict[str, Any], sources: dict[str, str]
) -> str | None:
    if old.get("config_hash") != digest:
        return "another config"
    if machine_differences(old["environment"], environment):
        return "another machine"
    before = old.get("sources", {})
    changed = (name for name, x in sources.items() if before.get(name, x) != x)
    return next((f"another version of {name}" for name in changed), None)


def keeping_the_last(place: Path | None, run: Callable[[], Result]) -> Result:
    """`place` is a default file or folder. Another run's finished result there is moved aside."""
    try:
        return run()
    except FinishedError:
        if place is None:
            raise
    names = (place.with_stem(f"{place.stem}-{number}") for number in itertools.count(1))
    aside = place.rename(next(name for name in names if not name.exists()))
    print(f"Moved the last result to {aside}")
    return run()


def machine_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def traits(environment: dict[str, Any]) -> dict[str, Any]:
        cpu = environment["cpu"]
        names = ("name", "cores", "threads", "selected", "torch_capability")
        return {f"CPU {name}": cpu[name] for name in names} | {"GPUs": environment["gpus"]}

    before, after = traits(old), traits(new)
    return [f"{name}: {x} against {after[name]}" for name, x in before.items() if x != after[name]]


def describe_run(result: Result) -> list[str]:
    environment = result["environment"]
    cpu = environment["cpu"]
    packages = ", ".join(
        f"{name} {version}" for name, version in environment["packages"].items() if version
    )
    notes = [
        ", ".join(
            [
                cpu["name"],
                f"{cpu['threads']} threads",
                f"kernel {cpu['selected']}",
                *environment["gpus"],
            ]
        ),
        packages,
    ]
    return (
        notes if result.get("complete") else [*notes, "Unfinished: run the same command to resume."]
    )


def _finite(x: Any) -> Any:
    """JSON has no NaN or infinity; null stands for both."""
    if isinstance(x, dict):
        return {key: _finite(item) for key, item in x.items()}
    if isinstance(x, list | tuple):
        return [_finite(item) for item in x]
    return None if isinstance(x, float) and not math.isfinite(x) else x
