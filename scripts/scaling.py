"""Time and peak memory of whole commands, from an empty cache.

python scripts/scaling.py synthetic   # 2,000 and 20,000 JPEG files, half in each domain
python scripts/scaling.py start       # commands that only print
python scripts/scaling.py classes     # 5,000 classes and 100,000 target rows of 768 features
python scripts/scaling.py huge        # labels two PNG files of 250 megapixels
"""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from records import append_result, format_table, read_results


def run_mada(*arguments: object, expected_status: int = 0) -> dict[str, float]:
    """Run the command in a child process, and return its peak memory."""
    command = [sys.executable, "-m", "mada", *map(str, arguments)]
    _, wait_status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if (status := os.waitstatus_to_exitcode(wait_status)) != expected_status:
        raise SystemExit(f"{command} exited with status {status}; expected {expected_status}.")
    return {"peak_mb": usage.ru_maxrss / 1024}


def benchmark_synthetic_images(work_directory: Path) -> None:
    rng = np.random.default_rng(0)
    for image_count in (2000, 20_000):
        directory = work_directory / str(image_count)
        source, target, frozen_run = directory / "source", directory / "target", directory / "frozen"
        for index in range(image_count):
            path = (source, target)[index % 2] / str(index // 2 % 10) / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((320, 240)).save(path)
        train = "train", "data=folder", f"data.source={source}", f"data.target={target}"
        train += "model.backbone=resnet18.a1_in1k", "model.image_size=96", "model.frozen_image_size=96"
        for name, arguments in {
            "train, frozen": (*train, f"out={frozen_run}"),
            "train, fine-tuned": (*train, "model=resnet18", "trainer.steps=20", f"out={directory / 'tuned'}"),
            "predict, cached": ("predict", frozen_run, target, "--out", directory / "labels.csv"),
            "suggest": ("suggest", frozen_run, "--count", 50, "--out", directory / "ask.csv"),
            "report": ("report", frozen_run),
        }.items():
            append_result("scaling", {"command": name, "images": image_count}, run_mada, *arguments)
    for column in ("seconds", "peak_mb"):
        print(format_table(read_results("scaling"), "command", "images", column, digits=0))


def benchmark_startup(work_directory: Path) -> None:
    for command, status in [("--help", 0), ("train sed=1", 2), ("train trainer.steps=0", 2)]:
        measure = partial(run_mada, *command.split(), expected_status=status)
        append_result("scaling", {"command": command, "images": 0}, measure)


def benchmark_many_classes(work_directory: Path) -> None:
    rng, run_directory = np.random.default_rng(0), work_directory / "run"
    means, target_offset = np.split(rng.standard_normal((5001, 768), np.float32), [5000])
    source, target = work_directory / "source.npz", work_directory / "target.npz"
    for path, sample_count, offset in [(source, 50_000, 0), (target, 100_000, target_offset)]:
        labels = np.arange(sample_count) % 5000
        np.savez(
            path, X=means[labels] + rng.standard_normal((sample_count, 768), np.float32) + offset, y=labels
        )

    def measure_training() -> dict[str, float]:
        usage = run_mada("train", f"data.source={source}", f"data.target={target}", f"out={run_directory}")
        metrics = json.loads((run_directory / "metrics.json").read_bytes())
        return usage | {
            "checkpoint_mb": (run_directory / "checkpoint.pt").stat().st_size / 1e6,
            "accuracy": 100 * metrics["target_accuracy"],
        }

    append_result("scaling", {"command": "train, 5,000 classes", "images": 150_000}, measure_training)


def benchmark_huge_images(work_directory: Path) -> None:
    image_directory, run_directory = work_directory / "huge", work_directory / "run"
    image_directory.mkdir()
    for mode in ("RGB", "RGBA"):
        # Create the image in a child process: this process's peak memory counts toward later children's.
        code = f"from PIL import Image; Image.new('{mode}', (15800, 15800), 'red').save('{mode}.png')"
        subprocess.run([sys.executable, "-c", code], cwd=image_directory, check=True)
    run_mada("train", "trainer.steps=2", f"out={run_directory}")
    arguments = "predict", run_directory, image_directory, "--out", work_directory / "labels.csv"
    append_result("scaling", {"command": "predict, 250 megapixels", "images": 2}, run_mada, *arguments)


BENCHMARKS = {
    "synthetic": benchmark_synthetic_images,
    "start": benchmark_startup,
    "classes": benchmark_many_classes,
    "huge": benchmark_huge_images,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    run_benchmark = BENCHMARKS[parser.parse_args().benchmark]
    with TemporaryDirectory() as directory:
        os.environ["MADA_CACHE"] = str(Path(directory, "cache"))
        run_benchmark(Path(directory))
