"""Exact ``relaxed_ot`` with a free budget, compared with HiGHS on the dense program of the same problems."""

import resource
import sys
import time
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
from records import append_result, format_table, read_results
from scipy.spatial.distance import cdist

from mada.transport import relaxed_ot

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from oracles import solve_dense_lp

SEED_COUNTS = {5000: 1, 300: 5, 1000: 1}  # By size. The largest is first, so it sets the peak memory.
MAX_DENSE_SIZE = 1000


def measure_solver(size: int, dimensions: int, seed: int) -> dict[str, float]:
    """Solve at β = 0.5 for ten Gaussian classes: balanced in the source, and ∝ 1 / rank in the target."""
    rng, target_shares = np.random.default_rng(seed), 1 / np.arange(1, 11)
    centers = rng.normal(0, 2, (10, dimensions))
    source_labels = rng.integers(0, 10, size)
    target_labels = rng.choice(10, size, p=target_shares / target_shares.sum())
    cost = cdist(rng.normal(centers[target_labels]), rng.normal(centers[source_labels]))
    start_time = time.perf_counter()
    value = relaxed_ot(cost, source_labels, 0.5).value
    seconds = time.perf_counter() - start_time
    error = speedup = peak_gb = np.nan
    if size <= MAX_DENSE_SIZE:
        start_time = time.perf_counter()
        error = abs(solve_dense_lp(cost, source_labels, 0.5) - value)
        speedup = (time.perf_counter() - start_time) / seconds
    else:
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"seconds": seconds, "times_faster": speedup, "error": error, "peak_gb": peak_gb}


if __name__ == "__main__":
    measure_solver(30, 2, 0)  # Import the solvers outside of the timed calls.
    for size, seed_count in SEED_COUNTS.items():
        for dimensions, seed in product((2, 32), range(1, seed_count + 1)):
            key = {"size": size, "dimensions": dimensions, "seed": seed}
            append_result("exact_solver", key, measure_solver, size, dimensions, seed)
    for column in ("seconds", "times_faster", "peak_gb"):
        print(format_table(read_results("exact_solver"), "dimensions", "size", column, median, 3))
