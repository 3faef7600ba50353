"""MADAOT on rotated moons: 300 independently drawn points per domain, and 1,000 new test points."""

import time
from itertools import product
from statistics import median

import numpy as np
from numpy.typing import NDArray
from records import append_result, format_table, read_results
from sklearn.datasets import make_moons

from mada.estimators import MADAOT

ESTIMATORS = {
    "no alignment (δ = 0)": MADAOT(delta=0, max_iter=1, transport_iter=1),
    "ζ = 1e-5": MADAOT(),
    "ζ by reverse validation": MADAOT(zeta=[1e-2, 1e-4, 1e-6], cv=2),
}
ROTATIONS = (10, 20, 30, 40, 50, 70, 90)


def make_rotated_moons(size: int, degrees: float, seed: int) -> tuple[NDArray, NDArray]:
    points, labels = make_moons(size, noise=0.1, random_state=seed)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (points - points.mean(0)) @ [[cos, sin], [-sin, cos]], labels


def measure_estimator(estimator: MADAOT, degrees: int, draw: int) -> dict[str, float]:
    source, labels = make_rotated_moons(300, 0, 1000 + draw)
    target, _ = make_rotated_moons(300, degrees, 2000 + draw)
    start_time = time.perf_counter()
    estimator.fit(np.r_[source, target], np.r_[labels, np.full(300, -1)], np.repeat([0, -1], 300))
    seconds = time.perf_counter() - start_time
    accuracy = estimator.score(*make_rotated_moons(1000, degrees, 3000 + draw))
    return {"seconds": seconds, "accuracy": 100 * accuracy}


if __name__ == "__main__":
    measure_estimator(MADAOT(), 0, 0)  # Import POT outside of the timed calls.
    for (method, estimator), degrees, draw in product(ESTIMATORS.items(), ROTATIONS, range(1, 11)):
        key = {"method": method, "degrees": degrees, "draw": draw}
        append_result("moons", key, measure_estimator, estimator, degrees, draw)
    print(format_table(read_results("moons"), "method", "degrees", "accuracy"))
    print(format_table(read_results("moons"), "method", "degrees", "seconds", median, 2))
