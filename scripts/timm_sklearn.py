"""The baseline that a user would write without mada: timm embeddings and a scikit-learn logistic regression.

python scripts/timm_sklearn.py MODEL.pkl TARGET OUT.csv [SOURCE]   # with SOURCE, it trains first
"""

import csv
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader


@torch.inference_mode()
def embed_images(paths: list[Path]) -> torch.Tensor:
    backbone = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config({"input_size": (3, 224, 224)}, model=backbone)
    )
    device, num_workers = ("cuda", 8) if torch.cuda.is_available() else ("cpu", 0)
    batches = DataLoader(paths, 16, num_workers=num_workers, collate_fn=partial(load_batch, transform))
    backbone.to(device)
    return torch.cat([backbone(batch.to(device)) for batch in batches]).cpu()


def load_batch(transform: Callable, paths: list[Path]) -> torch.Tensor:
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def create_head() -> LogisticRegression:
    return LogisticRegression(class_weight="balanced", max_iter=1000)


if __name__ == "__main__":
    model_path, target_directory, output_path, *source_directories = map(Path, sys.argv[1:])
    if source_directories:
        paths = sorted(source_directories[0].glob("*/*"))
        head = create_head().fit(embed_images(paths), [path.parent.name for path in paths])
        model_path.write_bytes(pickle.dumps(head))
    paths = sorted(target_directory.glob("*/*"))
    labels = pickle.loads(model_path.read_bytes()).predict(embed_images(paths))
    with output_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *zip(paths, labels, strict=True)])
