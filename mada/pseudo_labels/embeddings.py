"""The inputs of pseudo-labeling: embeddings of both domains, and the supervision of the target."""

from typing import NamedTuple

from torch import Tensor

from mada.pseudo_labels.outliers import SourceGeometry, find_outliers
from mada.pseudo_labels.zero_shot import ZeroShotClassifier


class TargetSupervision(NamedTuple):
    """Information on the target that the user supplied for training.

    Attributes
    ----------
    target_labels : Tensor of shape (n_target,), optional
        Class indices, or -1 for unlabeled samples.
    has_unknown_class : bool
        Whether the last class collects the samples that belong to no other class.
    zero_shot : ZeroShotClassifier, optional
        The classes according to a text encoder or a saved head.
    has_zero_shot_source : bool
        Whether the source was synthesized from the target by ``zero_shot``, and so is not independent of it.
    """

    target_labels: Tensor | None = None
    has_unknown_class: bool = False
    zero_shot: ZeroShotClassifier | None = None
    has_zero_shot_source: bool = False

    def select_samples(self, indices: Tensor) -> TargetSupervision:
        """Return the supervision of the target samples at ``indices``."""
        if self.target_labels is None:
            return self
        return self._replace(target_labels=self.target_labels[indices])


class DomainEmbeddings(NamedTuple):
    """Backbone outputs for both domains, without augmentation and before the offset is subtracted.

    Attributes
    ----------
    source : Tensor of shape (n_source, d)
        A sample that contains every source class, and no class that only the target has.
    source_labels : Tensor of shape (n_source,)
        Class indices of ``source``.
    target : Tensor of shape (n_target, d)
        Every target sample, in index order.
    scores : Tensor of shape (n_target, get_compressed_width(K))
        The network's class probabilities for ``target``, as ``compress_probabilities`` returns them.
    num_classes : int
        K.
    frozen : bool
        Whether the embeddings stay constant during training.
    supervision : TargetSupervision
        Aligned with ``target``.
    """

    source: Tensor
    source_labels: Tensor
    target: Tensor
    scores: Tensor
    num_classes: int
    frozen: bool = False
    supervision: TargetSupervision = TargetSupervision()

    def select_samples(self, indices: Tensor) -> DomainEmbeddings:
        """Return a copy that has only the target samples at ``indices``."""
        return self._replace(
            target=self.target[indices],
            scores=self.scores if self.scores is None else self.scores[indices],
            supervision=self.supervision.select_samples(indices),
        )

    def find_outliers(self) -> Tensor:
        """Return the mask, of shape (n_target,), of the samples that nothing may be fitted to."""
        geometry = SourceGeometry.fit(self.source, self.source_labels)
        return find_outliers(self.target, geometry, self.supervision.target_labels)
