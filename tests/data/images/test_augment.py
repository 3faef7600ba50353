import pytest
import torch

from mada.data.images.augment import augment_batch


def test_patch_is_one_small_black_or_white_rectangle():
    images = augment_batch(
        torch.full((400, 1, 56, 56), 0.5), "affine_patch", lambda count: torch.rand(count, 400)
    )[:, 0]
    patches = (images - 0.5).abs() > 0.1
    assert set(images[patches].tolist()) == {0, 1}
    assert torch.equal(patches, patches.any(1, keepdim=True) & patches.any(2, keepdim=True))
    assert patches.any((1, 2)).float().mean() == pytest.approx(0.7, abs=0.07)
    assert patches.float().mean((1, 2)).max() < 0.035


@pytest.mark.parametrize(("augmentation", "flips"), [("affine", False), ("crop", False), ("crop_flip", True)])
def test_augmentation_varies_by_image_and_flips_only_if_enabled(augmentation, flips):
    images = torch.linspace(0, 1, 16).expand(64, 3, 16, 16)
    augmented = augment_batch(images, augmentation, lambda count: torch.rand(count, 64))
    assert len(augmented.unique(dim=0)) == 64 and 0 <= augmented.min() <= augmented.max() <= 1 + 1e-6
    assert (augmented[:, 0, 8, 0] > augmented[:, 0, 8, -1]).any() == flips
