"""Section 7 of the relaxed IMD paper: Figures 1 to 4, written to docs/figures.

The paper does not give σ; the standard deviation here is 0.2.
"""

from itertools import product

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray
from records import FIGURES_DIRECTORY, append_result, read_results
from scipy.spatial.distance import cdist

from mada.transport import relaxed_ot

DRAW_COUNT = 50
BETAS_BY_ROTATION = {0: (0.1, 0.25, 0.5, 0.75, 1.0), 30: (0.1, 0.25, 0.5, 1.0, 2.0)}
PANELS = {"classes": [(2, 1.0), (3, 1.0), (5, 1.0)], "eta": [(3, 0.5), (3, 1.0), (3, 2.0)]}  # (K, η)
RELAXATIONS = ("global", "per_class")


def sample_domains(
    num_classes: int, eta: float, degrees: float, size: int, seed: int
) -> list[tuple[NDArray, NDArray]]:
    """Return source and target points with their labels. The target has the class proportions reversed."""
    rng, source_shares = np.random.default_rng(seed), np.exp(eta * np.arange(num_classes))
    domains = []
    for shares, rotation in [(source_shares, 0), (source_shares[::-1], np.radians(degrees))]:
        labels = rng.choice(num_classes, size, p=shares / source_shares.sum())
        angles = 2 * np.pi * labels / num_classes + rotation
        domains.append((np.c_[-np.sin(angles), np.cos(angles)] + rng.normal(0, 0.2, (size, 2)), labels))
    return domains


def measure_accuracies(num_classes: int, eta: float, degrees: float, beta: float) -> dict[str, float]:
    accuracies = {relaxation: np.empty(DRAW_COUNT) for relaxation in RELAXATIONS}
    for seed, relaxation in product(range(DRAW_COUNT), RELAXATIONS):
        (source, source_labels), (target, target_labels) = sample_domains(
            num_classes, eta, degrees, 300, seed
        )
        plan = relaxed_ot(cdist(target, source), source_labels, beta, relaxation).plan
        predictions = (plan @ np.eye(num_classes)[source_labels]).argmax(1)
        accuracies[relaxation][seed] = 100 * np.mean(predictions == target_labels)
    gains = accuracies["per_class"] - accuracies["global"]
    return {
        **{relaxation: np.median(values) for relaxation, values in accuracies.items()},
        "least_gain": gains.min(),
        "median_gain": np.median(gains),
        "most_gain": gains.max(),
    }


def plot_plans(degrees: int, betas: tuple[float, ...]) -> Figure:
    figure = Figure(figsize=(3.3 * len(betas), 6.2), layout="constrained")
    (source, source_labels), (target, target_labels) = sample_domains(3, 1.0, degrees, 100, 0)
    all_axes = figure.subplots(2, len(betas)).flat
    for axes, (relaxation, beta) in zip(all_axes, product(RELAXATIONS, betas), strict=True):
        plan = relaxed_ot(cdist(target, source), source_labels, beta, relaxation).plan
        target_indices, source_indices = np.nonzero(plan > 1e-9)
        colors = np.where(target_labels[target_indices] == source_labels[source_indices], "0.7", "tab:red")
        segments = np.stack([target[target_indices], source[source_indices]], 1)
        axes.add_collection(LineCollection(segments, colors=colors, lw=0.5))
        for points, labels, marker in [(source, source_labels, "o"), (target, target_labels, "^")]:
            axes.scatter(*points.T, c=[f"C{label}" for label in labels], marker=marker, s=14, zorder=2)
        axes.set(title=f"{relaxation.replace('_', ' ')}, β = {beta}", xticks=[], yticks=[], aspect="equal")
    figure.suptitle(f"θ = {degrees}°. Circles: source. Triangles: target. Red lines join different classes.")
    return figure


def plot_gains(degrees: int) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    rows = [{column: float(value) for column, value in row.items()} for row in read_results("gaussians")]
    for axes, settings in zip(figure.subplots(1, 2, sharey=True), PANELS.values(), strict=True):
        for num_classes, eta in settings:
            curve_key = num_classes, eta, degrees
            curve_rows = [row for row in rows if (row["classes"], row["eta"], row["degrees"]) == curve_key]
            betas, min_gains, median_gains, max_gains = (
                [row[column] for row in curve_rows]
                for column in ("beta", "least_gain", "median_gain", "most_gain")
            )
            axes.plot(betas, median_gains, marker="o", label=f"K = {num_classes}, η = {eta}")
            axes.fill_between(betas, min_gains, max_gains, alpha=0.15)
        axes.axhline(0, color="black", lw=0.5)
        axes.set(xlabel="β", ylabel="per-class − global accuracy, points")
        axes.legend()
    figure.suptitle(f"θ = {degrees}°. Median, minimum and maximum of {DRAW_COUNT} draws.")
    return figure


if __name__ == "__main__":
    for degrees, betas in BETAS_BY_ROTATION.items():
        for (num_classes, eta), beta in product(PANELS["classes"] + PANELS["eta"], betas):
            key = {"classes": num_classes, "eta": eta, "degrees": degrees, "beta": beta}
            append_result("gaussians", key, measure_accuracies, num_classes, eta, degrees, beta)
    figures = [
        plot_plans(0, (0.25, 0.5, 0.75)),
        plot_gains(0),
        plot_plans(30, (0.5, 1.0, 2.0)),
        plot_gains(30),
    ]
    for number, figure in enumerate(figures, 1):
        figure.savefig(FIGURES_DIRECTORY / f"gaussians-{number}.png", dpi=80)
