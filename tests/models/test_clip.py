import json
import os

import open_clip
import pytest
import torch
from safetensors.torch import save_file

from mada.models import clip
from mada.models.spec import ModelError

VISION = {"image_size": 16, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8}
TEXT = {"context_length": 8, "width": 32, "heads": 1, "layers": 1}
CONFIG = {"embed_dim": 32, "vision_cfg": VISION, "text_cfg": TEXT}
TOKEN_VISION = VISION | {"output_tokens": True}
CAPTIONING_CONFIGS = {
    "CoCa": CONFIG
    | {
        "vision_cfg": TOKEN_VISION | {"attentional_pool": True, "attn_pooler_heads": 1},
        "text_cfg": TEXT | {"embed_cls": True, "output_tokens": True},
        "multimodal_cfg": TEXT,
    },
    "MaMMUT": {"embed_dim": 32, "vision_cfg": TOKEN_VISION, "multimodal_cfg": TEXT},
}


def save_model_directory(directory, model, config):
    directory.mkdir()
    config = config | {"custom_text": isinstance(model, open_clip.CoCa)}
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.save(model.state_dict(), directory / "open_clip_pytorch_model.bin")
    return f"local-dir:{directory}"


def assert_encoders_match(name, weights, expected_model):
    """Compare the image encoder of training, that of a model file, and the text encoder."""
    hub_model = clip.read_clip_preprocessing(name, weights)["hub_model"]
    encoder, rebuilt = (
        clip.load_image_encoder(name, weights, hub_model)[0],
        clip.create_image_tower(hub_model[1])[0],
    )
    rebuilt.load_state_dict(encoder.state_dict())
    images, tokens = torch.randn(2, 3, 16, 16), open_clip.tokenize(["a cat"], 8)
    expected_model.eval()
    for tower in (encoder, rebuilt.eval()):
        torch.testing.assert_close(tower(images), expected_model.encode_image(images, normalize=False))
    expected_text = expected_model.encode_text(tokens, normalize=True)
    torch.testing.assert_close(clip.embed_sentences(name, weights, ["a cat"]), expected_text)


def test_weights_file_replaces_the_weights_of_a_directory(tmp_path, caplog):
    name, path = (
        save_model_directory(tmp_path / "clip", open_clip.CLIP(**CONFIG), CONFIG),
        tmp_path / "w.safetensors",
    )
    for modification_time in (1, 2):  # The second iteration saves other weights at the same path.
        model = open_clip.CLIP(**CONFIG)
        save_file(model.state_dict(), path)
        os.utime(path, (modification_time, modification_time))
        assert_encoders_match(name, path, model)
    assert "initialized randomly" not in caplog.text


def test_missing_or_incomplete_weights_file_is_rejected(tmp_path):
    model, path = open_clip.CLIP(**CONFIG), tmp_path / "w.safetensors"
    name = save_model_directory(tmp_path / "clip", model, CONFIG)
    with pytest.raises(ModelError, match="there is no file"):
        clip.read_clip_preprocessing(name, path)
    save_file(model.visual.state_dict(), path)
    with pytest.raises(ModelError, match="does not fit"):
        clip.read_clip_preprocessing(name, path)


@pytest.mark.parametrize("use_file", [False, True])
def test_tag_sets_preprocessing_and_activation(tmp_path, monkeypatch, use_file):
    model, path = open_clip.CLIP(**CONFIG, quick_gelu=True), tmp_path / "w.safetensors"
    save_file(model.state_dict(), path)
    tag = {"file": str(path), "mean": (0.1, 0.2, 0.3), "resize_mode": "squash", "quick_gelu": True}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "tiny", CONFIG)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tiny", {"tag": tag})
    weights = path if use_file else None
    fields = clip.read_clip_preprocessing("tiny.tag", weights)
    assert (fields["mean"], fields["crop_mode"]) == (tag["mean"], "squash")
    assert_encoders_match("tiny.tag", weights, model)
    with pytest.raises(ModelError, match="unknown tag"):
        clip.read_clip_preprocessing("tiny.typo", weights)


@pytest.mark.parametrize("family", CAPTIONING_CONFIGS)
def test_captioning_model_returns_one_embedding_for_each_image(tmp_path, family):
    config = CAPTIONING_CONFIGS[family]
    model = getattr(open_clip, family)(**config)
    assert_encoders_match(save_model_directory(tmp_path / "clip", model, config), None, model)
