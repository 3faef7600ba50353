"""Maps a predicted class to the probability that it is correct."""

import torch
from torch import Tensor, nn

from mada.models.hyperparameters import PREDICTION_HYPERPARAMETERS, PredictionHyperparameters

_MASKED_VOTE = -1e9
_EPSILON = 1e-9


class Calibration(nn.Module):
    """Calibrated class probabilities and novelty, from embeddings and predicted classes.

    The logits only select the class, because self-training makes them overconfident in their errors.

    Parameters
    ----------
    num_classes : int
    width : int
        Dimension of the embeddings.
    hyperparameters : PredictionHyperparameters

    Attributes
    ----------
    weights : Tensor of shape (width, num_classes)
    bias : Tensor of shape (num_classes,)
        With ``weights``, a linear map from an embedding to the votes of a source-only ensemble.
    intercept : Tensor of shape ()
        Log-odds at a vote margin of 0, fitted so that the target's mean confidence is the estimated accuracy.
    class_centers : Tensor of shape (num_classes, width)
        Center of each class in the target.
    distance_statistics : Tensor of shape (2,)
        Median and robust standard deviation of the target's distances to the nearest center.
    min_norm : Tensor of shape ()
        Norm below which an embedding is novel. Few features of a ReLU network respond to noise or to a blank
        image, so those inputs lie between the classes and are not far from any center.
    """

    weights: Tensor
    bias: Tensor
    intercept: Tensor
    class_centers: Tensor
    distance_statistics: Tensor
    min_norm: Tensor

    def __init__(
        self,
        num_classes: int,
        width: int,
        hyperparameters: PredictionHyperparameters = PREDICTION_HYPERPARAMETERS,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.hyperparameters = hyperparameters
        self.register_buffer("weights", torch.zeros(width, num_classes))
        self.register_buffer("bias", torch.zeros(num_classes))
        self.register_buffer("intercept", torch.zeros(()))
        self.register_buffer("class_centers", torch.zeros(num_classes, width))
        self.register_buffer("distance_statistics", torch.zeros(2))
        self.register_buffer("min_norm", torch.zeros(()))

    def forward(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Compute class probabilities and novelty.

        Parameters
        ----------
        embeddings : Tensor of shape (n, width)
        labels : Tensor of shape (n,)
            Predicted class indices.

        Returns
        -------
        probabilities : Tensor of shape (n, num_classes)
            The predicted class has the largest probability of each row.
        novelty : Tensor of shape (n,)
            From 0 to 1.
        """
        votes, vote_margin, novelty_logits = self.compute_evidence(embeddings, labels)
        label_mask = self._create_label_mask(labels)
        confidence = self.compute_confidence(vote_margin, novelty_logits)[:, None]
        # The other classes divide the remaining mass by their votes, shrunk toward a uniform division as far
        # as is needed for none to exceed the predicted class.
        vote_logits = (self.hyperparameters.vote_margin_slope * votes).masked_fill(label_mask, _MASKED_VOTE)
        by_votes = (1 - confidence) * vote_logits.softmax(1)
        uniform = (1 - confidence) / (self.num_classes - 1)
        max_excess = self.hyperparameters.max_runner_up_fraction * (confidence - uniform)
        shrinkage = (max_excess / (by_votes.amax(1, keepdim=True) - uniform).clamp_min(_EPSILON)).clamp_max(1)
        probabilities = confidence.where(label_mask, uniform + shrinkage * (by_votes - uniform))
        return probabilities, novelty_logits.sigmoid()

    def compute_evidence(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute the inputs of the confidence, none of which depends on ``intercept``.

        Parameters
        ----------
        embeddings : Tensor of shape (n, width)
        labels : Tensor of shape (n,)

        Returns
        -------
        votes : Tensor of shape (n, num_classes)
        vote_margin : Tensor of shape (n,)
        novelty_logits : Tensor of shape (n,)
        """
        hyperparameters = self.hyperparameters
        votes = embeddings @ self.weights + self.bias
        median, std = self.distance_statistics[0], self.distance_statistics[1]
        z_scores = (self.compute_center_distance(embeddings) - median) / std
        norm_ratio = self.min_norm / embeddings.norm(dim=1).clamp_min(_EPSILON)
        novelty_logits = torch.maximum(
            z_scores - hyperparameters.novelty_distance,
            hyperparameters.novelty_norm_slope * (norm_ratio.clamp_max(hyperparameters.max_norm_ratio) - 1),
        )
        return votes, compute_vote_margin(votes, self._create_label_mask(labels)), novelty_logits

    def compute_confidence(self, vote_margin: Tensor, novelty_logits: Tensor) -> Tensor:
        """Map vote margins (n,) and novelty logits (n,) to confidences (n,), from chance level to 1."""
        hyperparameters = self.hyperparameters
        margin_factor = (
            hyperparameters.vote_margin_slope * vote_margin.clamp(-1, 1) + self.intercept
        ).sigmoid()
        novelty_factor = (-hyperparameters.novelty_confidence_slope * novelty_logits).sigmoid()
        fraction = (margin_factor * novelty_factor).clamp_min(hyperparameters.min_confidence_fraction)
        return 1 / self.num_classes + (1 - 1 / self.num_classes) * fraction

    def compute_center_distance(self, embeddings: Tensor) -> Tensor:
        """Return the Euclidean distance (n,) from each of ``embeddings`` (n, width) to the nearest center."""
        origin = self.class_centers.mean(0)
        points, centers = embeddings - origin, self.class_centers - origin
        nearest_term = (centers.square().sum(1) - 2 * points @ centers.T).amin(1)
        return (points.square().sum(1) + nearest_term).clamp_min(0).sqrt()

    def _create_label_mask(self, labels: Tensor) -> Tensor:
        return labels[:, None] == torch.arange(self.num_classes, device=labels.device)


def compute_vote_margin(votes: Tensor, label_mask: Tensor) -> Tensor:
    """Subtract the largest vote of the other classes from the vote of the selected class.

    ``metrics.json`` stores the mean vote margin as ``support``.

    Parameters
    ----------
    votes : Tensor of shape (n, num_classes)
    label_mask : bool Tensor of shape (n, num_classes)
        One-hot rows that mark the selected class.

    Returns
    -------
    Tensor of shape (n,)
    """
    return (votes * label_mask).sum(1) - votes.masked_fill(label_mask, _MASKED_VOTE).amax(1)
