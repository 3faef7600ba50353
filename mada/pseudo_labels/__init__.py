"""Target pseudo-labels and the domain offset, computed from embeddings.

``solver.PseudoLabelSolver`` is the entry point. Shapes use ``n_source`` and ``n_target`` for the sample
counts, ``d`` for the embedding dimension and ``K`` for the class count.
"""
