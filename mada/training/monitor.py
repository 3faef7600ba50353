"""Observes training: the progress bar, the history of losses and scores, and TensorBoard."""

import time

import torch
from torch import Tensor
from tqdm import tqdm

from mada.objective.base import LossTerms, Objective
from mada.pseudo_labels.outliers import SourceGeometry, find_outliers
from mada.runs.checkpoint_file import MonitorState
from mada.runs.stored_keys import LOSS_TERM_KEYS, encode_fields
from mada.scores.accuracy import compute_accuracy, compute_class_proportions, compute_confusion_matrix
from mada.scores.inference import Predictions
from mada.scores.label_free import LabelFreeScores, compute_label_free_scores, find_nearest_neighbors
from mada.training.evaluation_subset import EvaluationSubset, Snapshot
from mada.training.hyperparameters import TRAINING_HYPERPARAMETERS
from mada.training.tensorboard_logger import TensorBoardLogger

_MIN_FIGURE_INTERVAL_SECONDS = 10  # Of training time.


class Monitor:
    """Records losses and scores. It never changes the training state, and never stops a run.

    Parameters
    ----------
    evaluation_subset : EvaluationSubset
    objective : Objective
    source_class_proportions : Tensor of shape (num_classes,)
    tensorboard : TensorBoardLogger or None
    progress_bar : tqdm
    is_primary_model : bool
        False for the source-only baseline, whose evaluation only updates ``latest_snapshot``.

    Attributes
    ----------
    history : dict
        The ``[step, value]`` pairs of each curve.
    latest_snapshot : Snapshot or None
        Predictions on the evaluation subset at the last evaluation.
    neighbors : Tensor of shape (n_target, k), or None
        Nearest neighbors in the subset's target. They are fixed early in training, so that the scores of
        different methods are comparable. An outlier is its own neighbor.
    step_count : int
        Number of steps of the whole run.
    sample_count : int
        Number of samples drawn for training.
    training_seconds : float
        Time spent on training, excluding evaluation.
    """

    def __init__(
        self,
        evaluation_subset: EvaluationSubset,
        objective: Objective,
        source_class_proportions: Tensor,
        tensorboard: TensorBoardLogger | None,
        progress_bar: tqdm,
        is_primary_model: bool,
    ) -> None:
        self.evaluation_subset = evaluation_subset
        self.objective = objective
        self.source_class_proportions = source_class_proportions
        self.tensorboard = tensorboard
        self.progress_bar = progress_bar
        self.is_primary_model = is_primary_model
        self.history: dict[str, list[list[float]]] = {}
        self.latest_snapshot: Snapshot | None = None
        self.neighbors: Tensor | None = None
        self.step_count, self.sample_count = objective.steps, 0
        self.training_seconds = 0.0
        self._seconds_at_last_figure = 0.0
        self._timer_start = time.perf_counter()

    def restart_timer(self) -> None:
        """Start a new interval of ``training_seconds``."""
        self._timer_start = time.perf_counter()

    def record_step(self, sample_count: int) -> None:
        """Count a completed step and its samples."""
        self.sample_count += sample_count
        self.progress_bar.update()

    def log_losses(self, losses: Tensor, step: int) -> None:
        """Log the mean of ``losses`` (n_steps, 4), the ``LossTerms`` of the steps since the last call."""
        self._accumulate_time()
        means = LossTerms(*losses.mean(0))
        terms = encode_fields(means._asdict(), LOSS_TERM_KEYS)
        values = {f"loss/{key}": mean.item() for key, mean in terms.items()}
        self.progress_bar.set_postfix(
            loss=f"{means.source + means.uncertainty + means.critic:.3f}", refresh=False
        )
        if self.tensorboard and (diagnostics := self.objective.diagnostics()):
            values["relaxation/budget"] = diagnostics.class_budget.sum().item()
            if diagnostics.violation is not None:
                values["relaxation/violation"] = diagnostics.violation.item()
        self._log_scalars(values, step)
        self.restart_timer()

    def update_neighbors(self, step: int) -> None:
        """Compute ``neighbors`` if they are due at ``step``. The loop calls this before each step."""
        due_step = round(self.objective.steps / TRAINING_HYPERPARAMETERS.neighbor_step_divisor)
        if self.is_primary_model and step == due_step:
            start_time = time.perf_counter()
            self.neighbors = self._find_neighbors(self.evaluation_subset.take_snapshot())
            self._timer_start += time.perf_counter() - start_time

    def compute_label_free_scores(self, snapshot: Snapshot) -> LabelFreeScores:
        """Score a snapshot with the fixed ``neighbors``, or with its own if they are not computed yet."""
        neighbors = self._get_neighbors(snapshot)
        source_labels, num_classes = self.evaluation_subset.source_labels, len(self.source_class_proportions)
        is_inlier = _get_inlier_mask(neighbors)
        target = self.remove_outliers(snapshot).target
        inlier_neighbors = (is_inlier.cumsum(0) - 1)[neighbors[is_inlier]]
        return compute_label_free_scores(
            snapshot.source, source_labels, target, inlier_neighbors, num_classes
        )

    def remove_outliers(self, snapshot: Snapshot) -> Snapshot:
        """Return ``snapshot`` without its target outliers, which are fixed together with ``neighbors``."""
        is_inlier = _get_inlier_mask(self._get_neighbors(snapshot))
        return snapshot._replace(target=Predictions(*(column[is_inlier] for column in snapshot.target)))

    def evaluate_model(self, step: int) -> None:
        """Update ``latest_snapshot`` and, for the primary model, log its scores and figures."""
        self._accumulate_time()
        self.latest_snapshot = snapshot = self.evaluation_subset.take_snapshot()
        if self.is_primary_model:
            scores = self.compute_label_free_scores(snapshot)
            values = {f"label_free/{key}": value for key, value in scores.to_stored().items()}
            label_pair = self.evaluation_subset.predict_scored_samples()
            if label_pair and (accuracy := compute_accuracy(*label_pair)):
                values |= {f"target/{key}": value for key, value in accuracy.to_stored().items()}
            self._log_figures(snapshot, label_pair, step)
            self._log_scalars(values, step)
        self.restart_timer()

    def get_state(self) -> MonitorState:
        """Return the state that a checkpoint stores."""
        snapshot = self.latest_snapshot
        return MonitorState(
            history=self.history,
            latest_snapshot=[list(predictions) for predictions in snapshot] if snapshot else None,
            neighbors=self.neighbors,
            sample_count=self.sample_count,
            training_seconds=self.training_seconds,
        )

    def load_state(self, state: MonitorState) -> None:
        """Restore the result of ``get_state``."""
        snapshot = state.latest_snapshot
        self.history = state.history
        self.latest_snapshot = (
            Snapshot(*(Predictions(*columns) for columns in snapshot)) if snapshot else None
        )
        self.neighbors = state.neighbors
        self.sample_count = state.sample_count
        self.training_seconds = state.training_seconds

    def adopt_history(self, encoder_monitor: Monitor) -> None:
        """Report the curves, steps and time of the encoder stage, in place of the short head stage's."""
        self.history, self.step_count = encoder_monitor.history, encoder_monitor.step_count
        self.sample_count = encoder_monitor.sample_count
        self.training_seconds = encoder_monitor.training_seconds

    def _get_neighbors(self, snapshot: Snapshot) -> Tensor:
        return self._find_neighbors(snapshot) if self.neighbors is None else self.neighbors

    def _find_neighbors(self, snapshot: Snapshot) -> Tensor:
        source, target = snapshot.source.features, snapshot.target.features
        geometry = SourceGeometry.fit(source, self.evaluation_subset.source_labels)
        inlier_indices = (~find_outliers(target, geometry)).nonzero()[:, 0]
        inlier_neighbors = inlier_indices[find_nearest_neighbors(target[inlier_indices])[1]]
        neighbors = torch.arange(len(target))[:, None].repeat(1, inlier_neighbors.shape[1])
        return neighbors.index_copy_(0, inlier_indices, inlier_neighbors)

    def _accumulate_time(self) -> None:
        self.training_seconds += time.perf_counter() - self._timer_start

    def _log_scalars(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self.history.setdefault(name, []).append([step, float(f"{value:.5g}")])
        if self.tensorboard:
            self.tensorboard.log_scalars(values, step)

    def _log_figures(self, snapshot: Snapshot, label_pair: tuple[Tensor, Tensor] | None, step: int) -> None:
        is_due = self.training_seconds - self._seconds_at_last_figure >= _MIN_FIGURE_INTERVAL_SECONDS
        if not self.tensorboard or not (is_due or step == self.objective.steps):
            return
        self._seconds_at_last_figure = self.training_seconds
        num_classes = len(self.source_class_proportions)
        target_proportions = compute_class_proportions(
            self.remove_outliers(snapshot).target.labels, num_classes
        )
        self.tensorboard.log_class_proportions(self.source_class_proportions, target_proportions, step)
        if label_pair:
            self.tensorboard.log_confusion_matrix(compute_confusion_matrix(*label_pair, num_classes), step)
        if diagnostics := self.objective.diagnostics():
            self.tensorboard.log_class_budget(diagnostics.class_budget.cpu(), step)
            if diagnostics.class_transport is not None:
                self.tensorboard.log_class_transport(diagnostics.class_transport.cpu(), step)


def _get_inlier_mask(neighbors: Tensor) -> Tensor:
    """Mark the samples that are not their own neighbor. The only sample of a target is an inlier."""
    return (neighbors[:, 0] != torch.arange(len(neighbors))) | (len(neighbors) == 1)
