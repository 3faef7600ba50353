"""Copies predicted images into one directory for each class."""

import filecmp
import re
import shutil
from itertools import count
from pathlib import Path

_UNSAFE_CHARACTERS = re.compile(r'[<>:"/\\|?*%\x00-\x1f]|^\.|[. ]$')


def copy_to_class_directory(output_directory: Path, image_path: Path, label: str) -> None:
    """Copy an image into the subdirectory of ``output_directory`` that is named after ``label``.

    Characters that are unsafe in a file name are percent-encoded. No file is replaced: a different image of
    the same name gets a numeric suffix, and an identical one is not copied again.
    """
    class_directory = output_directory / _UNSAFE_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", label)
    class_directory.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        name = image_path.name if number == 1 else f"{image_path.stem}-{number}{image_path.suffix}"
        destination = class_directory / name
        try:
            with image_path.open("rb") as source_file, destination.open("xb") as destination_file:
                shutil.copyfileobj(source_file, destination_file)
            return
        except FileExistsError:
            if destination.is_file() and filecmp.cmp(image_path, destination, shallow=False):
                return
