"""Optimal transport in which source classes may receive more mass than their proportion."""

from mada.transport.class_reductions import compute_class_means, count_by_class, sum_by_class
from mada.transport.entropic import solve_entropic_ot
from mada.transport.exact import solve_exact_ot
from mada.transport.min_max import MinMaxTransport, min_max_ot
from mada.transport.problem import Capacities, Relaxation, SolverError, TransportSolution
from mada.transport.relaxed import RelaxedTransport, relaxed_ot
from mada.transport.unbalanced import UnbalancedTransport, unbalanced_ot

__all__ = [
    "Capacities",
    "MinMaxTransport",
    "Relaxation",
    "RelaxedTransport",
    "SolverError",
    "TransportSolution",
    "UnbalancedTransport",
    "compute_class_means",
    "count_by_class",
    "min_max_ot",
    "relaxed_ot",
    "solve_entropic_ot",
    "solve_exact_ot",
    "sum_by_class",
    "unbalanced_ot",
]
