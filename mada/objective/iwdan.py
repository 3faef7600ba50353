"""The IWDAN baseline."""

from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from scipy.optimize import nnls
from torch import Tensor

from mada.critics import Source, Target
from mada.critics.base import validate_arguments
from mada.objective.base import Adaptation, CleanView
from mada.objective.dann import Dann
from mada.objective.hyperparameters import OBJECTIVE_HYPERPARAMETERS
from mada.transport import sum_by_class


class IwDann(Dann):
    """DANN with source classes weighted by an estimate w of the ratio of class proportions q / p.

    With the soft source confusion matrix C and the mean target prediction μ::

        adversary = −½ · ( E_S w_y · log(1 − D(z)) + E_T log D(z) )
        w ← (w + argmin_{v ≥ 0} ‖C v − μ‖²) / 2,  with v scaled so that E_S v_y = 1

    Parameters
    ----------
    period : int
        Steps between updates of w. The update runs on the CPU.
    **dann
        Arguments of ``Dann``.

    Attributes
    ----------
    confusion, predicted : Tensor of shape (K, K) and (K,)
        Sums of C and μ since the last update.
    class_weights : Tensor of shape (K,)
        w.

    References
    ----------
    Tachet des Combes et al. (2020). Domain Adaptation with Conditional Distribution Matching and Generalized
    Label Shift.
    """

    confusion: Tensor
    predicted: Tensor
    class_weights: Tensor

    @validate_arguments
    def __init__(self, *, period: PositiveInt, **dann: Any) -> None:
        super().__init__(**dann)
        self.period = period
        self.register_buffer("confusion", torch.zeros(self.num_classes, self.num_classes))
        self.register_buffer("predicted", torch.zeros(self.num_classes))
        self.register_buffer("class_weights", torch.ones(self.num_classes))

    def adapt(self, source: Source, target: Target, clean: CleanView) -> Adaptation:
        """Accumulate C and μ, update w if that is due, and compute the weighted domain loss."""
        probabilities = source.logits.detach().softmax(1)
        with torch.autocast(probabilities.device.type, enabled=False):
            self.confusion += sum_by_class(probabilities.T, source.labels, self.num_classes) / len(
                probabilities
            )
        self.predicted += target.logits.detach().softmax(1).mean(0)
        if (self.step + 1) % self.period == 0:
            self._update_class_weights()
        return super().adapt(source, target, clean)

    def compute_source_weights(self, source_scores: Tensor, labels: Tensor) -> Tensor:
        """Return each sample's class weight, of shape (n_source,)."""
        return self.class_weights[labels]

    def _update_class_weights(self) -> None:
        confusion, predicted = (
            np.nan_to_num(sums.cpu().numpy()) for sums in (self.confusion, self.predicted)
        )
        weights = nnls(confusion, predicted)[0]
        weights *= confusion.sum() / max(confusion.sum(0) @ weights, 1e-12)
        self.class_weights.lerp_(
            torch.from_numpy(weights).to(self.class_weights), OBJECTIVE_HYPERPARAMETERS.iwdan_momentum
        )
        self.confusion.zero_()
        self.predicted.zero_()
