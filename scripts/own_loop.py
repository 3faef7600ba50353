"""The training loops of docs/own-loop.md, in the setup of `mada train data=usps_mnist data.shift=2`.

The network, the augmentation, the optimizer and the step count are the command's. The data is in $MADA_DATA.
`rows` is the page's first loop, `plain` is its five-argument call, and `source_only` does not adapt.
"""

import argparse
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import torch
from records import append_result, format_table, read_results
from sklearn.metrics import balanced_accuracy_score
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mada import MadaLoss
from mada.data.datasets import load_digit_pair
from mada.data.images import ImageFormat, augment_batch
from mada.models import DeviceConfig, create_lenet
from mada.training import configure_malloc

STEPS = 5000


def generate_index_batches(sample_count: int) -> Iterator[Tensor]:
    while True:
        yield from DataLoader(range(sample_count), 64, shuffle=True)


def measure_loop(loop: str, augmentation: str, seed: int) -> dict[str, float]:
    image_format, rng = ImageFormat(28, 1, 1.0, "bilinear"), np.random.default_rng(seed)
    task = load_digit_pair("usps", "mnist", Path(os.environ["MADA_DATA"]), False, image_format, 2, rng)
    source, target = task.source.images, task.unlabelled
    torch.manual_seed(seed)
    encoder = create_lenet(28).to(memory_format=torch.channels_last)
    head = nn.Sequential(nn.Dropout(0.5), nn.Linear(500, 10))
    criterion = MadaLoss(10, 500, steps=STEPS, target_size=len(target) if loop == "rows" else None)
    network = nn.ModuleList([encoder, head])
    optimizer = torch.optim.AdamW(
        [*network.parameters(), *criterion.parameters()], 2e-3, weight_decay=0.05, fused=True
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, STEPS, pct_start=0.02, cycle_momentum=False
    )

    def compute_outputs(images: Tensor, is_training: bool) -> tuple[Tensor, Tensor]:
        """Return features and logits. A training pass has augmentation, dropout and gradients."""
        kind = augmentation if is_training else "none"
        inputs = augment_batch(images / 255, kind, lambda count: torch.rand(count, len(images)))
        network.train(is_training)
        with torch.set_grad_enabled(is_training), DeviceConfig.from_settings("cpu").autocast():
            features = encoder(2 * inputs - 1)
            return features, head(features)

    source_batches, target_batches = generate_index_batches(len(source)), generate_index_batches(len(target))
    for _ in range(STEPS):
        source_indices, target_indices = next(source_batches), next(target_batches)
        features, logits = compute_outputs(source[source_indices], is_training=True)
        labels = task.source.labels[source_indices]
        if loop == "source_only":
            loss = nn.functional.cross_entropy(logits.float(), labels)
        else:
            images, options = target[target_indices], {}
            if loop == "rows":
                options = {"clean": compute_outputs(images, is_training=False), "rows": target_indices}
            loss = criterion(features, logits, labels, *compute_outputs(images, is_training=True), **options)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    test_batches = (
        task.target.images[indices] for indices in torch.arange(len(task.target.labels)).split(256)
    )
    predictions = torch.cat(
        [compute_outputs(batch, is_training=False)[1].argmax(1) for batch in test_batches]
    )
    return {"balanced_accuracy": 100 * balanced_accuracy_score(task.target.labels, predictions)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", nargs="+", default=["rows", "plain", "source_only"])
    parser.add_argument("--augment", nargs="+", default=["affine_patch"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    configure_malloc()
    for loop, augmentation, seed in product(arguments.loops, arguments.augment, arguments.seeds):
        key = {"loop": loop, "augment": augmentation, "seed": seed}
        append_result("own_loop", key, measure_loop, loop, augmentation, seed)
    print(format_table(read_results("own_loop"), "loop", "augment", "balanced_accuracy"))
