"""Record and check golden values from 500 MB of JSON Lines, and compare with a bare json.loads.

Targets: at most 300 MB of memory, and 3 times the CPU time of json.loads on each line.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

MOST_MEGABYTES, MOST_TIMES = 300, 3
BARE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def loss(step: int) -> float:
    return 2 + 8 / math.sqrt(step + 1) + math.sin(step) / 20


def flat(step: int) -> dict[str, object]:
    return {
        "step": step,
        "loss": loss(step),
        "grad_norm": round(loss(step + 1) / 3, 4),
        "lr": 3e-4 / (1 + step / 1e6),
        "tokens_per_second": 12_000 + step % 800,
        "memory": 31.5,
    }


def mixed(index: int) -> dict[str, object]:
    """Four ranks, nested objects, text, and now and then an evaluation."""
    step, rank = divmod(index, 4)
    train = {"loss": loss(index), "lr": 3e-4, "grad_norm": loss(step) / 3}
    row = {"step": step, "rank": rank, "time": f"2026-01-01T10:00:{index % 60:02}", "train": train}
    return row | ({"eval": {"loss": loss(step)}} if step % 100 == 0 else {})


SHAPES: dict[str, Callable[[int], dict[str, object]]] = {
    "flat": flat,
    "narrow": lambda step: {"step": step, "loss": round(loss(step), 4)},
    "wide": lambda step: {"step": step} | {f"m{n}": (step * n % 997) / 100 for n in range(40)},
    "mixed": mixed,
}


def write(path: Path, row: Callable[[int], dict[str, object]], megabytes: int) -> None:
    with path.open("w") as file:
        for first in range(0, sys.maxsize, 1000):
            file.writelines(json.dumps(row(index)) + "\n" for index in range(first, first + 1000))
            if file.tell() >= megabytes * 1e6:
                return


def measure(*arguments: object) -> tuple[float, float]:
    """The CPU seconds and peak megabytes of a Python process, which must succeed."""
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    argv = [sys.executable, *map(str, arguments)]
    _, status, usage = os.wait4(os.posix_spawn(argv[0], argv, os.environ, file_actions=quiet), 0)
    if status:
        sys.exit(f"{argv} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    options = parser.parse_args()
    met = True
    for shape in options.shape or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            log, golden = Path(folder, "metrics.jsonl"), Path(folder, "golden.json")
            write(log, SHAPES[shape], options.megabytes)
            bare, _ = measure("-c", BARE, log)
            for command in ("update", "check"):
                seconds, peak = measure("-m", "slurm_ci", "golden", command, golden, log)
                print(
                    f"{shape}, golden {command}: {seconds:.1f} s, {seconds / bare:.2f} times "
                    f"json.loads (target {MOST_TIMES}); {peak:.0f} MB (target {MOST_MEGABYTES})",
                    flush=True,
                )
                met &= seconds / bare <= MOST_TIMES and peak <= MOST_MEGABYTES
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
