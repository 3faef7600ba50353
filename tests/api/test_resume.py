import pytest
from helpers import load_weights, save_image, train_on_directories, write_class_directories


def train(image_directories, *overrides, **options):
    train_on_directories(
        *image_directories,
        "data.test=test",
        "trainer.steps=2",
        "out=run",
        "resume=true",
        *overrides,
        **options,
    )


@pytest.fixture
def finished_run(tmp_path, image_directories):
    write_class_directories(tmp_path / "test", seed=2000)
    train(image_directories)
    return tmp_path / "run"


def test_resume_of_a_finished_run_rejects_changed_images_and_labels(
    tmp_path, image_directories, finished_run, capsys
):
    weights = load_weights(finished_run)
    for split in ("source", "target", "test"):
        path = tmp_path / split / "green" / "2.png"
        content = path.read_bytes()
        moved_path = path.rename(tmp_path / split / "red" / "+.png")  # The order of the images is the same.
        train(image_directories, expected_status=2)
        save_image(moved_path.rename(path), seed=7)
        train(image_directories, expected_status=2)
        assert capsys.readouterr().err.count("images or labels have changed") == 2
        path.write_bytes(content)
    train(image_directories)
    assert "already finished" in capsys.readouterr().out and load_weights(finished_run) == weights


def test_resume_of_a_finished_run_without_fingerprints_uses_the_checkpoint(
    image_directories, finished_run, capsys
):
    (finished_run / "fingerprints.json").unlink()
    train(image_directories)
    save_image(image_directories[0] / "red" / "0.png", seed=7)
    train(image_directories, expected_status=2)
    (finished_run / "checkpoint.pt").unlink()
    train(image_directories, expected_status=2)
    assert capsys.readouterr().err.count("overwrite=true") == 2
    train(image_directories, "overwrite=true")
