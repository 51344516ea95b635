"""Shows how often the benchmark's verdict is right. Takes about ten minutes on a quiet machine.

Ten runs compare an arm with itself, and ten with a copy that spins for a tenth of each call's time.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from attn8.lab.bench import runner, summary
from attn8.lab.bench.config import checked_config

SLOWED_WORKER = """#!{python}
import runpy, time
import attn8.lab.bench.kernel as kernel

def slowed(*args, attention=kernel.attention, **kwargs):
    start = time.perf_counter()
    out = attention(*args, **kwargs)
    end = start + 1.1 * (time.perf_counter() - start)
    while time.perf_counter() < end:
        pass
    return out

kernel.attention = slowed
runpy.run_module("attn8.lab.bench.worker", run_name="__main__")
"""


def verdicts(test: str) -> Counter[str]:
    config = checked_config({"baseline": "auto", "tests": test, "kernel": {"preset": "dinov2"}})
    found: Counter[str] = Counter()
    for _ in range(10):
        ratio = summary.speedup(
            *runner.run(config, None, False, lambda _: None)["entries"][0]["cells"]
        )
        print(f"  {ratio}", flush=True)
        found[ratio.verdict if ratio else "failed"] += 1
    print(dict(found))
    return found


def main() -> int:
    print("An arm against itself:")
    same = verdicts("auto")
    print("A planted 10% slowdown:")
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "slowed-python")
        python.write_text(SLOWED_WORKER.format(python=sys.executable))
        python.chmod(0o755)
        slowed = verdicts(f"auto@{python}")
    return 0 if same["no clear difference"] >= 9 and slowed["slower"] >= 9 else 1


if __name__ == "__main__":
    sys.exit(main())
