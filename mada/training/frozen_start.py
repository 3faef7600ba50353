"""``trainer.frozen_start``: initialization of the layers after the backbone, before it is fine-tuned."""

from mada.pseudo_labels.linear_probe import SourceLinearProbe
from mada.training.embeddings import embed_samples, sample_source_indices
from mada.training.state import TrainingState


def initialize_head(state: TrainingState) -> None:
    """Set the head of ``state.network`` to the linear probe of the untrained backbone's source embeddings.

    Fine-tuning under a randomly initialized head degrades the backbone's pretrained features. A class that
    the source lacks starts with zero weights.
    """
    network, labels = state.network, state.source.classes.cpu()
    indices = sample_source_indices(labels, state.source.num_classes)
    if state.frozen_embeddings is None:
        samples = state.source.samples.select(indices)
        source = embed_samples(network, samples, state.device_config, state.distributed, is_source=True)
    else:
        source = state.frozen_embeddings.source[indices]
    probe = SourceLinearProbe.fit(source, labels[indices].to(source.device))
    weights = source.new_zeros(state.source.num_classes, source.shape[1])
    bias = weights.new_zeros(len(weights))
    weights[probe.classes], bias[probe.classes] = probe.weights.T, probe.bias - probe.center @ probe.weights
    network.set_linear_head(*state.distributed.broadcast_object((weights.cpu(), bias.cpu())))
