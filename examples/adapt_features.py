"""Adapt a classifier to a target with other class proportions and a shifted mean, on feature arrays."""

import numpy as np

import mada

generator = np.random.default_rng(0)
class_means, domain_offset = generator.normal(size=(4, 32)), 3 * generator.normal(size=32)
source_labels = np.arange(4).repeat(100)
target_labels = np.arange(4).repeat([200, 120, 60, 20])  # Used only to measure the accuracy.
source = class_means[source_labels] + generator.normal(size=(400, 32))
target = class_means[target_labels] + generator.normal(size=(400, 32)) + domain_offset

for method in ("source_only", "mada"):
    predictor = mada.fit((source, source_labels), target, method=method, verbose=False)
    accuracy = np.mean(predictor.probabilities(target).argmax(1) == target_labels)
    print(f"{method}: accuracy {accuracy:.1%}, estimated {predictor.metrics['estimated_accuracy']:.1%}")
