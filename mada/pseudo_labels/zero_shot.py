"""A linear classifier that was not fitted to source samples: text embeddings of classes, or a saved head."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mada.models.class_gaussians import ClassGaussians, fit_class_gaussians
from mada.pseudo_labels.hyperparameters import PSEUDO_LABEL_HYPERPARAMETERS as HYPERPARAMETERS
from mada.pseudo_labels.hyperparameters import PseudoLabelHyperparameters
from mada.pseudo_labels.neighbor_graph import MAX_GRAPH_SIZE, build_neighbor_graph
from mada.pseudo_labels.outliers import find_outliers
from mada.pseudo_labels.probability_compression import get_chunk_size
from mada.transport import count_by_class

_MASKED_LOGIT = -1e4


class ZeroShotClassifier(NamedTuple):
    """A linear classifier of embeddings, with a reliability for each class.

    Attributes
    ----------
    weights, bias : Tensor of shape (K, d) and (K,)
        The map from embeddings to logits.
    trust : Tensor of shape (K,)
        Reliability of each class's predictions, in [0, 1].
    """

    weights: Tensor
    bias: Tensor
    trust: Tensor

    @classmethod
    def from_head(cls, weights: Tensor, bias: Tensor) -> ZeroShotClassifier:
        """Wrap ``weights`` of shape (K, d) and ``bias`` of shape (K,), with the maximum trust."""
        return cls(weights, bias, torch.full_like(bias, HYPERPARAMETERS.max_zero_shot_trust))

    @classmethod
    def from_text_embeddings(cls, directions: Tensor) -> ZeroShotClassifier:
        """Build from text embeddings of shape (K, d), for standardized image embeddings of norm √d."""
        weights = HYPERPARAMETERS.zero_shot_logit_scale * directions / directions.shape[1] ** 0.5
        return cls.from_head(weights, torch.zeros(len(weights)))

    def select_classes(self, classes: Tensor) -> ZeroShotClassifier:
        """Reindex by ``classes`` of shape (new_K,). An index of -1 adds a class that is never predicted."""
        weights, bias, trust = (tensor.to(classes.device)[classes] for tensor in self)
        return ZeroShotClassifier(weights, bias.where(classes >= 0, _MASKED_LOGIT), trust * (classes >= 0))

    def predict_probabilities(self, embeddings: Tensor) -> Tensor:
        """Map embeddings of shape (n, d) to probabilities of shape (n, K)."""
        return functional.linear(embeddings, self.weights.to(embeddings), self.bias.to(embeddings)).softmax(1)

    def compute_log_likelihoods(self, embeddings: Tensor) -> Tensor:
        """Map embeddings of shape (n, d) to log-likelihoods of shape (n, K).

        The prediction for a sample of class k is modeled as k with probability ``trust[k]``, and as uniform
        otherwise.
        """
        trust = self.trust.to(embeddings)
        return (trust * self.predict_probabilities(embeddings) + (1 - trust) / len(trust)).log()

    def estimate_trust(self, source: Tensor, labels: Tensor) -> ZeroShotClassifier:
        """Return a copy whose trust is proportional to each class's one-vs-rest Cohen's κ on the source.

        Parameters
        ----------
        source : Tensor of shape (n_source, d)
            Embeddings.
        labels : Tensor of shape (n_source,)
            Class indices. A class with no sample gets trust 0.
        """
        num_classes = len(self.bias)
        chunks = source.split(get_chunk_size(num_classes))
        predictions = torch.cat([self.predict_probabilities(chunk).argmax(1) for chunk in chunks])
        correct_counts, true_counts, predicted_counts = (
            count_by_class(indices, num_classes, source.dtype)
            for indices in (labels[predictions == labels], labels, predictions)
        )
        chance_counts = true_counts * predicted_counts / len(labels)
        max_excess = ((true_counts + predicted_counts) / 2 - chance_counts).clamp_min(1e-6)
        kappa = ((correct_counts - chance_counts) / max_excess).clamp_min(0)
        return self._replace(trust=(HYPERPARAMETERS.max_zero_shot_trust * kappa).where(true_counts > 0, 0))

    def synthesize_source(
        self,
        target: Tensor,
        class_mask: Tensor,
        hyperparameters: PseudoLabelHyperparameters = HYPERPARAMETERS,
    ) -> tuple[ZeroShotClassifier, ClassGaussians]:
        """Fit a substitute for the source to the target samples that are predicted as each class.

        A classifier with low confidence often favors one class everywhere. The biases are therefore moved
        toward equal peak logits, by a bounded amount that does not give an absent class a cluster.

        Parameters
        ----------
        target : Tensor of shape (n_target, d)
            Embeddings.
        class_mask : Tensor of shape (K,)
            True for the classes to synthesize.
        hyperparameters : PseudoLabelHyperparameters
            The graph weight and the zero-shot fields are read.

        Returns
        -------
        classifier : ZeroShotClassifier
            A copy with corrected biases.
        gaussians : ClassGaussians
            The substitute for the source.
        """
        max_sample_count = min(MAX_GRAPH_SIZE, get_chunk_size(len(self.bias)))
        target = target[:: math.ceil(len(target) / max_sample_count)]
        target = target[~find_outliers(target, None)]
        graph, weight = (
            build_neighbor_graph(target, hyperparameters.uses_graph),
            hyperparameters.neighbor_weight,
        )
        classifier = self.select_classes(torch.arange(len(class_mask)).where(class_mask, -1))
        logits = functional.linear(target, classifier.weights, classifier.bias)[:, class_mask]

        high, low = hyperparameters.no_correction_confidence, hyperparameters.full_correction_confidence
        correction_weight = ((high - logits.softmax(1).amax(1).mean()) / (high - low)).clamp(0, 1)
        smoothed = graph.smooth_scores(logits - logits.mean(1, keepdim=True), weight)
        peaks = smoothed.kthvalue(max(1, round(hyperparameters.peak_logit_quantile * len(target))), 0).values
        bound = hyperparameters.max_bias_correction
        classifier.bias[class_mask] -= correction_weight * (peaks - peaks.median()).clamp(-bound, bound)

        labels = graph.smooth_scores(classifier.predict_probabilities(target), weight).argmax(1)
        head = classifier.weights, classifier.bias
        return classifier, fit_class_gaussians(target, labels, head, class_mask, is_source=False)
