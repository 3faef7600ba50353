"""Exports a finished run as an ONNX model, or its backbone as weights for timm."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from mada.data.storage.atomic import atomic_write
from mada.models.backbones import FROM_SCRATCH
from mada.models.classifier import Classifier, ProbabilityModel
from mada.models.clip import OPEN_CLIP_TOWER
from mada.models.encoders import ConcatenatedEncoder
from mada.models.spec import CUSTOM_BACKBONE, FEATURES_BACKBONE, Architecture
from mada.runs.directory import RunDirectory
from mada.runs.errors import RunError
from mada.runs.model_file import load_model, read_architecture
from mada.runs.predictor import Predictor
from mada.runs.tensor_file import save_tensors

_MAX_INLINE_WEIGHT_BYTES = 2**31 - 2**26  # An ONNX file is limited to 2 GiB, including the graph.


def export_onnx(run_directory: Path, output_path: Path) -> None:
    """Write a run's model, with its calibration, as an ONNX file.

    The input ``images`` is float32 of shape (batch, channels, size, size) in [0, 1], or (batch, features).
    The output is ``probabilities``. The metadata holds ``classes`` and ``preprocessing`` as JSON.

    Parameters
    ----------
    run_directory : Path
        A finished run, or its model file.
    output_path : Path
        Weights that exceed ONNX's 2 GiB limit are written to ``<output_path>.data``.
    """
    if find_spec("onnxscript") is None:
        raise RunError("Export needs two more packages: pip install onnx onnxscript")
    classifier = Predictor(run_directory, device="cpu").model
    architecture = classifier.architecture
    program = torch.onnx.export(
        ProbabilityModel(classifier).eval(),
        (torch.zeros(2, *architecture.shape),),
        input_names=["images"],
        output_names=["probabilities"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which contain local paths.
    program.model.metadata_props.update(
        classes=json.dumps(architecture.classes),
        preprocessing=json.dumps(_describe_preprocessing(architecture)),
    )
    if sum(tensor.nbytes for tensor in classifier.state_dict().values()) > _MAX_INLINE_WEIGHT_BYTES:
        program.save(output_path, external_data=True)
        return
    with atomic_write(output_path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())


def export_backbone(run_directory: Path, output_path: Path) -> None:
    """Write a run's whole backbone as a safetensors file with timm's keys.

    ``timm.create_model(name, **arguments, checkpoint_path=output_path)`` loads it strictly. The metadata
    holds ``name``, ``img_size``, and as JSON ``arguments`` and ``preprocessing``, with ``mean`` and ``std``.

    Parameters
    ----------
    run_directory : Path
        A finished run, or its model file.
    output_path : Path

    Raises
    ------
    RunError
        If the backbone is not a timm model.
    """
    model_path = RunDirectory(run_directory.expanduser()).model_file
    architecture = read_architecture(model_path)
    name, arguments = architecture.hub_model or (architecture.backbone, {})
    if name in (*FROM_SCRATCH, FEATURES_BACKBONE, CUSTOM_BACKBONE, OPEN_CLIP_TOWER):
        raise RunError(
            f"model.backbone={architecture.backbone} is not a timm model, so it has no timm keys. "
            f"Its weights are in {model_path}."
        )
    backbone, image_size = _select_backbone(load_model(model_path).classifier)
    arguments = arguments | {"num_classes": 0}
    if backbone.pretrained_cfg.get("fixed_input_size"):  # Other models take no such argument.
        arguments["img_size"] = image_size
    preprocessing = _describe_preprocessing(architecture)
    preprocessing |= {"image_size": image_size, "mean": architecture.mean, "std": architecture.std}
    save_tensors(
        output_path,
        backbone.state_dict(),
        name=name,
        img_size=str(image_size),
        arguments=json.dumps(arguments),
        preprocessing=json.dumps(preprocessing),
    )


def _select_backbone(classifier: Classifier) -> tuple[Any, int]:
    """Return the timm model to export, the fine-tuned one if there are two, and its input side in pixels."""
    encoder = classifier.network.backbone if classifier.frozen is None else classifier.frozen
    backbone = encoder.fine_tuned if isinstance(encoder, ConcatenatedEncoder) else encoder
    architecture = classifier.architecture
    return backbone.body, architecture.fine_tuned_image_size or architecture.image_size


def _describe_preprocessing(architecture: Architecture) -> dict[str, Any]:
    """Describe the steps from a file to the input tensor, in their order. docs/runs.md defines each key."""
    if architecture.input_shape:
        return {"input_shape": architecture.input_shape, "feature_names": architecture.feature_names}
    integer_level, float_level = architecture.white_level
    return {
        "white_level": {"integer": integer_level or None, "float": float_level or None},
        "exif_transpose": True,
        "color_space": "sRGB",
        "alpha_background": "white_or_black",
        "channels": architecture.channels,
        "crop": architecture.crop,
        "crop_mode": architecture.crop_mode,
        "image_size": architecture.image_size,
        "interpolation": architecture.interpolation,
        "antialias": architecture.interpolation != "nearest",
        "divisor": 255,
    }
