"""The relaxed IMD of 1-Lipschitz functions, as minibatch optimal transport (Proposition 22)."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from mada.critics.base import ClassBudget, Critic, Estimate, Source, Target, validate_arguments
from mada.critics.cost import compute_matching_cost
from mada.transport import TransportSolution, solve_entropic_ot

DEFAULT_REG = 0.1
DEFAULT_REG_M = 0.2
DEFAULT_ITERATIONS = 20


class TransportCritic(Critic):
    """The cost of transporting the target batch into the capacities of the source batch.

    Parameters
    ----------
    reg : float
        Entropy weight, as a fraction of the cost's standard deviation.
    reg_m : float or None
        Weight of a KL penalty that replaces the target marginal constraint, so that a sample with no match
        in the batch is not transported to another class. None keeps the constraint.
    task_weight : float
        Weight of the classifier's log-loss, which is added to the cosine distance.
    iterations : int
        Solver iterations per batch.
    **shape
        ``num_classes`` and ``feature_dim``, which are optional.
    """

    is_capturable = True

    @validate_arguments
    def __init__(
        self,
        *,
        reg: PositiveFloat = DEFAULT_REG,
        reg_m: PositiveFloat | None = DEFAULT_REG_M,
        task_weight: NonNegativeFloat = 0.0,
        iterations: PositiveInt = DEFAULT_ITERATIONS,
        **shape: int,
    ) -> None:
        super().__init__(**shape)
        self.reg, self.reg_m, self.task_weight, self.iterations = reg, reg_m, task_weight, iterations

    def solve_transport(self, cost: Tensor, source: Source, budget: ClassBudget) -> TransportSolution:
        """Solve the relaxed problem for ``cost`` of shape (n_target, n_source)."""
        return solve_entropic_ot(
            cost,
            budget.compute_capacities(source.labels),
            self.reg,
            reg_m=self.reg_m,
            max_iter=self.iterations,
            stop_early=False,
        )

    def forward(self, source: Source, target: Target, budget: ClassBudget) -> Estimate:
        """Return ⟨plan, cost⟩, with the plan held constant."""
        solution = self.solve_transport(
            compute_matching_cost(source, target, self.task_weight), source, budget
        )
        return Estimate(solution.value_linear, budget.split, violation=solution.violation, plan=solution.plan)
