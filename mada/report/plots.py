"""The report's figures."""

import io
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor
from torch.nn import functional

from mada.report.html import encode_data_uri

_CURVES_BY_PANEL = {
    "Loss terms": ("loss/source", "loss/uncertainty", "loss/critic"),
    "Label-free scores": (
        "label_free/source_accuracy",
        "label_free/confidence",
        "label_free/neighbour_agreement",
    ),
    "Target accuracy (only scores)": (
        "target/balanced_accuracy",
        "target/accuracy",
        "target/worst_class_accuracy",
    ),
}
_STAGE_TITLES = {"before": "Without adaptation", "after": "This run"}
_MAX_TSNE_POINTS = 400  # Per domain.
# The tab20 colors without its two grays, the dark shades first.
_CLASS_COLORS = colormaps["tab20"]([*range(0, 14, 2), 16, 18, *range(1, 14, 2), 17, 19])[:, :3]


def encode_figure_uri(figure: Figure) -> str:
    """Encode ``figure`` as a PNG data URI."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # The font may lack some glyphs.
        figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return encode_data_uri("image/png", buffer.getvalue())


def plot_training_curves(history: Mapping[str, Sequence[Sequence[float]]]) -> Figure:
    """Plot the loss terms and scores of ``history``, which maps each curve to its [step, value] pairs."""
    panels = {title: names for title, names in _CURVES_BY_PANEL.items() if names[0] in history}
    figure = Figure(figsize=(3.8 * len(panels), 3.2), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name in names:
            points = np.array(history[name])
            label = name.partition("/")[2].replace("_", " ")
            axes.plot(*points.T, label=label, marker="o" if len(points) < 12 else None)
        axes.set(title=title, xlabel="step")
        axes.legend(fontsize=8)
    return figure


def plot_embeddings(samples: Mapping[str, Tensor], classes: Sequence[str]) -> Figure:
    """Plot a joint t-SNE projection of both domains, without and with adaptation.

    Parameters
    ----------
    samples : mapping of str to Tensor
        The tensors of ``samples.safetensors``.
    classes : sequence of str
        The class names. The largest predicted classes get a color, and the others are gray.
    """
    stages = [stage for stage in _STAGE_TITLES if f"{stage}.source.features" in samples]
    figure = Figure(figsize=(5 * len(stages) + 2, 5), layout="constrained")
    class_sizes = samples["after.target.labels"].bincount(minlength=len(classes))
    colored_classes = class_sizes.argsort(descending=True, stable=True)[: len(_CLASS_COLORS)].tolist()
    palette = np.full((len(classes), 3), 0.85)
    palette[colored_classes] = _CLASS_COLORS[: len(colored_classes)]
    for axes, stage in zip(figure.subplots(1, len(stages), squeeze=False)[0], stages, strict=True):
        source, source_labels = _subsample_points(
            samples[f"{stage}.source.features"], samples["source.labels"]
        )
        target, target_labels = _subsample_points(
            samples[f"{stage}.target.features"], samples[f"{stage}.target.labels"]
        )
        source_points, target_points = np.split(
            _project_with_tsne(torch.cat([source, target])), [len(source)]
        )
        source_colors, target_colors = palette[source_labels.numpy()], palette[target_labels.numpy()]
        axes.scatter(
            *source_points.T, s=22, facecolors="none", edgecolors=source_colors, label="source, true class"
        )
        axes.scatter(*target_points.T, s=16, marker="x", c=target_colors, label="target, predicted class")
        axes.set(title=_STAGE_TITLES[stage], xticks=[], yticks=[])
        axes.legend(fontsize=8)
    patches = [Patch(color=palette[label]) for label in colored_classes]
    names = [classes[label][:24] for label in colored_classes]
    legend = figure.legend(patches, names, loc="outside right upper", fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _subsample_points(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    indices = torch.linspace(0, len(labels) - 1, min(_MAX_TSNE_POINTS, len(labels))).long()
    return features[indices], labels[indices]


def _project_with_tsne(features: Tensor) -> np.ndarray:
    from sklearn.manifold import TSNE

    features = features.float()
    points = functional.normalize(features - features.mean(0))
    tsne = TSNE(perplexity=min(30, (len(points) - 1) / 3), max_iter=400, init="random", random_state=0)
    return tsne.fit_transform(points.numpy())
