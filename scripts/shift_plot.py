"""Plots accuracy against label shift from results/digits.csv, and writes docs/figures/shift.png."""

from collections import defaultdict
from statistics import median

from matplotlib.figure import Figure
from records import FIGURES_DIRECTORY, read_results

LEGEND_LABELS = {
    "mada": "mada",
    "self_training": "Rebalanced self-training",
    "fixmatch": "FixMatch",
    "asa": "ASA",
    "dann": "DANN",
}

if __name__ == "__main__":
    accuracies: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in read_results("digits"):
        accuracies[row["method"]][float(row["data.shift"])].append(float(row["balanced_accuracy"]))
    figure = Figure((6.4, 2.8), layout="constrained")
    axes = figure.subplots()
    for method, label in LEGEND_LABELS.items():
        shifts = sorted(accuracies[method])
        medians = [median(accuracies[method][shift]) for shift in shifts]
        axes.plot(shifts, medians, "o-", label=label, zorder=3 if method == "mada" else 2)
    source_only_median = median(value for values in accuracies["source_only"].values() for value in values)
    axes.axhline(source_only_median, color="grey", linestyle="--", label="Source only")
    axes.set(
        xlabel="Label shift α (target shares ∝ rank^−α)", ylabel="Balanced accuracy, %", xticks=[0, 1, 1.5, 2]
    )
    axes.set_title("USPS→MNIST with augmentation, median over seeds", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)
    figure.savefig(FIGURES_DIRECTORY / "shift.png", dpi=110)
