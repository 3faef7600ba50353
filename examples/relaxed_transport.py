"""Propagate labels along a transport plan under label shift, with and without a per-class budget."""

import numpy as np
from scipy.spatial.distance import cdist

from mada.transport import relaxed_ot

generator = np.random.default_rng(0)
class_means = 4 * np.eye(3)
source_labels, target_labels = np.arange(3).repeat(50), np.arange(3).repeat([110, 30, 10])
source = class_means[source_labels] + generator.normal(size=(150, 3))
target = class_means[target_labels] + generator.normal(size=(150, 3))

for beta in (0.0, 0.5):  # beta=0 is balanced transport, which must move target samples to wrong classes.
    solution = relaxed_ot(cdist(target, source), source_labels, beta=beta, relaxation="per_class")
    class_mass = np.asarray(solution.plan) @ np.eye(3)[source_labels]
    print(f"beta={beta}: accuracy {np.mean(class_mass.argmax(1) == target_labels):.1%}")
