"""The state of the relaxation at the latest step, for monitoring."""

from typing import NamedTuple

from torch import Tensor

from mada.transport import sum_by_class


class Diagnostics(NamedTuple):
    """The state of the relaxation at the latest step.

    Attributes
    ----------
    class_budget : Tensor of shape (K,)
        The per-class budget that the critic used.
    class_transport : Tensor of shape (K, K) or None
        Entry (i, j) is the mass that the critic's plan transports from target samples predicted as class i
        to source class j. None if the critic solves no plan.
    violation : Tensor of shape () or None
        Mass by which that plan exceeds its capacities.
    """

    class_budget: Tensor
    class_transport: Tensor | None
    violation: Tensor | None


class CriticRecord(NamedTuple):
    """The tensors of one critic call from which ``Diagnostics`` are computed on request.

    Attributes
    ----------
    class_budget, violation, plan
        The fields of the critic's ``Estimate``.
    source_labels : Tensor of shape (n_source,)
    target_logits : Tensor of shape (n_target, K)
    """

    class_budget: Tensor
    violation: Tensor | None
    plan: Tensor | None
    source_labels: Tensor
    target_logits: Tensor

    def compute_diagnostics(self) -> Diagnostics:
        """Sum the plan by predicted target class and by source class."""
        class_transport, num_classes = None, self.target_logits.shape[1]
        if self.plan is not None:
            by_source_class = sum_by_class(self.plan.detach(), self.source_labels, num_classes)
            class_transport = sum_by_class(by_source_class.T, self.target_logits.argmax(1), num_classes).T
        return Diagnostics(self.class_budget, class_transport, self.violation)
