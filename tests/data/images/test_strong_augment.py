import pytest
import torch

from mada.data.images import augment_batch
from mada.data.images.strong_augment import compute_channel_statistics, distort_colors

COUNT = 2000


def draw_uniform(count):
    return torch.rand(count, COUNT)


@pytest.mark.parametrize("shape", [(1, 20, 20), (3, 20, 20), (3, 70, 61)])
def test_strong_keeps_the_shape_and_the_range(shape):
    images = torch.rand(50, *shape)
    augmented = augment_batch(
        images, "strong", lambda count: torch.rand(count, 50), compute_channel_statistics(images)
    )
    assert augmented.shape == images.shape and 0 <= augmented.min() <= augmented.max() <= 1
    assert ((augmented - images).flatten(1).abs().mean(1) > 0.01).all()


def test_strong_keeps_handedness():
    """The center of a left-to-right ramp still rises, unless the image is solarized."""
    ramp = torch.linspace(0.1, 0.5, 32).expand(COUNT, 3, 32, 32)
    center = augment_batch(ramp, "strong", draw_uniform)[:, :, 15:17].mean((1, 2))
    assert (center[:, 17] > center[:, 14]).float().mean() > 0.9


def test_strong_keeps_color_learnable():
    """With reference images of all colors, each color is still its image's most likely one by far."""
    colors = torch.arange(COUNT) % 3
    images = (0.15 + 0.6 * torch.eye(3)[colors, :, None, None] + 0.1 * torch.rand(COUNT, 3, 8, 8)).clamp(0, 1)
    means = augment_batch(images, "strong", draw_uniform, compute_channel_statistics(images)).mean((2, 3))
    is_colored = means.std(1) > 0.02
    assert (means.argmax(1) == colors)[is_colored].float().mean() > 0.55


def test_distort_colors_gives_half_of_the_images_the_reference_statistics():
    reference = torch.tensor([[0.02, 0.02, 0.02], [0.3, 0.5, 0.7]]).view(1, 2, 3, 1, 1)
    means = distort_colors(torch.rand(COUNT, 3, 8, 8), draw_uniform, reference).mean((2, 3))
    matches = (means - torch.tensor([0.3, 0.5, 0.7])).abs().amax(1) < 1e-4
    assert matches.float().mean() == pytest.approx(0.5, abs=0.05)


def test_distort_colors_gray_has_the_luma_of_pillow():
    images = torch.rand(1, 3, 8, 8)

    def select_only_gray(count):
        return torch.tensor([1.0, 0, 1, 1, 1, 1] if count == 6 else [1.0] * count)[:, None]

    expected = torch.einsum("c,nchw->nhw", torch.tensor([0.299, 0.587, 0.114]), images)
    torch.testing.assert_close(
        distort_colors(images, select_only_gray, None), expected.expand(1, 3, 8, 8), atol=2e-3, rtol=0
    )
