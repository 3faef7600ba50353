"""Times mada beside its peers, interleaved, and prints the ratios with their range.

python scripts/speed.py                       # all parts, on the CPU; `training` needs the `peers` extra
python scripts/speed.py --device cuda         # the same on a GPU
python scripts/speed.py overhead loop critic  # some parts

The images are synthetic JPEG files, so no data is needed. Run nothing else beside it.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from records import append_result, read_results
from speed_solvers import build_class_constrained_solvers, build_critic_losses, build_unbalanced_solvers
from speed_trainers import (
    build_bare_steps,
    build_library_steps,
    build_mada_steps,
    build_plain_dann_steps,
    create_workload,
    read_clock,
)

type Contenders = dict[str, Callable[[], object]]
type Cases = Iterator[tuple[str, Callable[[], Contenders]]]

PEER_SETTINGS = {
    "data.augment": "crop",
    "model.pretrained": False,
    "model.projection": 0,
    "model.normalise": False,
}
PEER_SETTINGS |= {"trainer.frozen_start": False, "trainer.layer_decay": 1}


def time_contenders(
    build_contenders: Callable[[], Contenders], device: torch.device, rounds: int
) -> dict[str, float]:
    """Return each contender's milliseconds, and ``ratio``: the fastest other's time over the first one's."""
    contenders = build_contenders()

    def time_calls(call: Callable[[], object], repeat_count: int = 1) -> float:
        start_time = read_clock(device)
        results = [call() for _ in range(repeat_count)]
        if isinstance(results[0], timedelta):  # The contender has timed itself.
            return sum(result.total_seconds() for result in results) / repeat_count
        return (read_clock(device) - start_time) / repeat_count

    # These calls are also the warm-up.
    repeat_counts = {name: 1 + int(0.1 / time_calls(call)) for name, call in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, call) in product(range(rounds), contenders.items()):
        time.sleep(0.25)  # NumPy's idle threads spin for a while, and would slow the next contender.
        times[name].append(time_calls(call, repeat_counts[name]))
    first_times, *other_times = times.values()
    ratios = [other / first for first, other in zip(first_times, min(other_times, key=median), strict=True)]
    return {"ratio": median(ratios), "lowest": min(ratios), "highest": max(ratios)} | {
        f"ms_{name}": 1000 * median(values) for name, values in times.items()
    }


def list_overhead_cases(directory: Path, device: torch.device) -> Cases:
    """Divide the time of `method=mada` steps by that of the bare network's passes and the optimizer."""

    def build_contenders(model: str) -> Contenders:
        workload = create_workload(directory, device, model)
        return {"bare": build_bare_steps(workload), "mada": build_mada_steps(workload)}

    for model in ("resnet50" if device.type == "cuda" else "resnet18", "dinov2_finetune", "lenet"):
        yield model, partial(build_contenders, model)


def list_loop_cases(directory: Path, device: torch.device) -> Cases:
    """Divide the time of a plain DANN loop's steps, on a DataLoader, by that of `method=mada` steps."""

    def build_contenders(model: str, precision: str) -> Contenders:
        workload = create_workload(directory, device, model)
        return {
            "mada": build_mada_steps(workload),
            "plain": build_plain_dann_steps(workload, precision == "bf16"),
        }

    cases = [("resnet50", "fp32"), ("resnet50", "bf16")] if device.type == "cuda" else [("resnet18", "fp32")]
    for case in cases:
        yield " ".join(case), partial(build_contenders, *case)


def list_critic_cases(_: Path, device: torch.device) -> Cases:
    """Divide the time of geomloss's unbalanced loss by the transport critic's, forward and backward."""
    for size in (32, 256, 1024):
        yield str(size), partial(build_critic_losses, size, device)


def list_training_cases(directory: Path, device: torch.device) -> Cases:
    """Divide the time of the faster library's steps by mada's. The libraries run in float32."""

    def build_contenders(model: str, method: str, precision: str) -> Contenders:
        workload = create_workload(directory, device, model)
        settings = ({} if model == "lenet" else PEER_SETTINGS) | {"trainer.precision": precision}
        return {"mada": build_mada_steps(workload, method, settings), **build_library_steps(workload, method)}

    for case in product(["lenet", "resnet18"], ["dann", "deepjdot"], ["auto", "fp32"]):
        yield " ".join(case), partial(build_contenders, *case)


def list_asa_cases(directory: Path, device: torch.device) -> Cases:
    """Divide the time of an unaugmented ASA step by that of a mada step."""
    workload = create_workload(directory, device, "lenet")
    yield (
        "lenet",
        lambda: {
            name: build_mada_steps(workload, name, {"data.augment": "none"}) for name in ("mada", "asa")
        },
    )


def list_solver_cases(_: Path, device: torch.device) -> Cases:
    """Divide the time of the fastest peer by the solver's, and with class capacities by without."""
    for size in (64, 256, 1024, 4096):
        yield f"unbalanced {size}", partial(build_unbalanced_solvers, size, device)
        for budget in ("fixed", "free"):
            yield f"{budget} budget {size}", partial(build_class_constrained_solvers, size, budget, device)


PARTS = {
    "overhead": list_overhead_cases,
    "loop": list_loop_cases,
    "critic": list_critic_cases,
    "training": list_training_cases,
    "asa": list_asa_cases,
    "solver": list_solver_cases,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # Those of the peers.
    results_name = f"speed_{arguments.device.type}"
    with TemporaryDirectory() as directory:
        for part in arguments.parts or PARTS:
            for case, build_contenders in PARTS[part](Path(directory), arguments.device):
                key = {"part": part, "case": case}
                append_result(
                    results_name, key, time_contenders, build_contenders, arguments.device, arguments.rounds
                )
            print(f"\n{PARTS[part].__doc__}")
            for row in read_results(results_name):
                if row["part"] == part:
                    ratio, lowest, highest = (float(row[key]) for key in ("ratio", "lowest", "highest"))
                    print(f"  {row['case']:28}{ratio:.2f} ({lowest:.2f} to {highest:.2f})")
