"""Linear programs for column generation. HiGHS keeps its basis between solves."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mada.transport.problem import SolverError

TOLERANCE = 1e-9


def create_linear_program(equality_values: NDArray, upper_bounds: NDArray) -> Any:
    """Create a ``highspy.Highs`` with equality rows, then upper-bounded rows, and no columns."""
    import highspy

    highs: Any = highspy.Highs()
    highs.silent()
    highs.setOptionValue("presolve", "off")
    highs.setOptionValue("small_matrix_value", 1e-12)
    for kind in ("primal", "dual"):
        highs.setOptionValue(f"{kind}_feasibility_tolerance", TOLERANCE)
    lower = np.append(equality_values, np.full(len(upper_bounds), -np.inf))
    upper = np.append(equality_values, upper_bounds)
    highs.addRows(len(lower), lower, upper, 0, [], [], [])
    return highs


def solve_linear_program(highs: Any) -> tuple[NDArray, NDArray]:
    """Return the optimal value of each column and the dual of each row, or raise ``SolverError``."""
    highs.run()
    if highs.getModelStatus().name == "kUnknown":  # A warm start can stall on a degenerate basis.
        highs.clearSolver()
        highs.run()
    if (status := highs.getModelStatus()).name != "kOptimal":
        raise SolverError(f"HiGHS did not reach an optimum: {highs.modelStatusToString(status)}.")
    solution = highs.getSolution()
    return np.array(solution.col_value), np.array(solution.row_dual)
