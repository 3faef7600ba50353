from argparse import Namespace

import pytest
import timm
import torch
from safetensors.torch import save_file

from mada.models.blocks import freeze_leading_blocks, group_parameters_by_block
from mada.models.classifier import Classifier, build_classifier
from mada.models.spec import Architecture, ModelError, ModelSettings

DEFAULT_SETTINGS = {
    "frozen": False,
    "projection": 0,
    "dropout": 0.0,
    "batch_norm": "joint",
    "trained_blocks": None,
    "patch_mean": False,
    "normalise": False,
    "pretrained": False,
    "weights": None,
    "image_size": 32,
}


def build_model(backbone, **overrides):
    return build_classifier(ModelSettings(backbone=backbone, **DEFAULT_SETTINGS | overrides), ["a", "b"])


@pytest.mark.parametrize("schema", [ModelSettings, Architecture])
def test_model_schema_documents_every_field(schema):
    assert [name for name, field in schema.model_fields.items() if not field.description] == []


@pytest.mark.parametrize("backbone", ["lenet", "small_cnn", "resnet18", "test_vit", "mobilenetv3_small_050"])
def test_network_returns_features_and_logits(backbone):
    model = build_model(backbone)
    features, logits = model.network(torch.rand(2, model.architecture.channels, 32, 32))
    assert features.shape == (2, model.network.feature_dim) and logits.shape == (2, 2)


@pytest.mark.parametrize("backbone", ["coat_lite_tiny", "crossvit_tiny_240", "pit_ti_224", "resnet50_clip"])
def test_patch_mean_is_skipped_without_prefix_tokens(backbone):
    with torch.device("meta"):
        model = build_model(backbone, frozen=True, patch_mean=True, image_size=None)
        assert model(torch.zeros(2, *model.architecture.shape)).shape == (2, 2)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_backbone_uses_local_weights_and_its_pretrained_normalization(tmp_path, suffix):
    reference, path = timm.create_model("test_resnet").eval(), tmp_path / f"weights{suffix}"
    (save_file if suffix == ".safetensors" else torch.save)(reference.state_dict(), path)
    model, images = build_model("test_resnet", weights=path, frozen=True), torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(reference.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = reference.forward_head(reference.forward_features((images - mean) / std), pre_logits=True)
    assert torch.allclose(model.frozen(images), expected, atol=1e-5)
    assert not any(parameter.requires_grad for parameter in model.frozen.parameters())
    with pytest.raises(ModelError, match=r"Check model\.backbone"):
        build_model("resnet18", weights=path)


@pytest.mark.parametrize(
    ("policy", "mixes_domains", "updates_statistics"),
    [("joint", True, True), ("separate", False, True), ("frozen", False, False)],
)
def test_forward_batches_follows_the_batch_norm_policy(policy, mixes_domains, updates_statistics):
    network, source = build_model("small_cnn", batch_norm=policy).network.train(), torch.rand(4, 3, 32, 32)
    source_features = [
        network.forward_batches(source, torch.rand(4, 3, 32, 32) * scale)[0][0] for scale in (1, 0.1)
    ]
    assert torch.allclose(*source_features, atol=1e-6) != mixes_domains
    assert network.backbone.body[2].running_mean.any() == updates_statistics


@pytest.mark.parametrize(
    "backbone", ["test_resnet", "vit_tiny_patch16_224", "test_convnext", "test_efficientnet"]
)
def test_trained_blocks_freezes_the_weights_and_statistics_of_the_leading_blocks(backbone):
    model = build_model(backbone, trained_blocks=2, patch_mean=True)
    encoder = model.network.backbone
    groups = group_parameters_by_block(encoder)
    assert [parameter for group in groups for parameter in group] == list(encoder.parameters())
    trainable = [{parameter.requires_grad for parameter in group} for group in groups if group]
    assert trainable == [{False}] * (len(trainable) - 2) + [{True}] * 2
    norms = [module for module in encoder.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    assert all(norm.training == norm.weight.requires_grad for norm in norms)


def test_group_parameters_by_block_finds_the_layers_of_a_wrapped_transformer():
    transformer = timm.create_model("test_vit", num_classes=0)
    groups = group_parameters_by_block(torch.nn.Sequential(transformer, torch.nn.Flatten()))
    assert len(groups) == 1 + len(transformer.blocks)
    assert transformer.pos_embed in set(groups[0]) and transformer.norm.weight in set(groups[-1])


@pytest.mark.parametrize("projection", [0, 8])
def test_set_linear_head_is_the_inverse_of_get_linear_head(projection):
    network = build_model("lenet", projection=projection).network
    head = tuple(map(torch.randn_like, network.get_linear_head()))
    network.set_linear_head(*head)
    torch.testing.assert_close(network.get_linear_head(), head, atol=1e-4, rtol=0)


def test_trained_blocks_rejects_a_backbone_without_blocks():
    with pytest.raises(ModelError, match="trained_blocks=null"):
        freeze_leading_blocks(torch.nn.Linear(2, 2), 2)


def test_patch_mean_is_concatenated_to_the_class_token():
    backbone, images = build_model("test_vit", frozen=True, patch_mean=True).frozen, torch.rand(2, 3, 32, 32)
    tokens = backbone.body.forward_features((images - backbone.mean) / backbone.std)
    pooled_tokens = torch.stack([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    expected = torch.layer_norm(pooled_tokens, pooled_tokens.shape[2:]).flatten(1)
    assert torch.allclose(backbone(images), expected, atol=1e-5)


def test_network_subtracts_the_offset_from_the_target_only():
    network, images = build_model("small_cnn").network.eval(), torch.rand(2, 3, 32, 32)
    network.offset.normal_()
    (source, _), (target, _) = network.forward_batches(images, images)
    assert torch.allclose(source - target, network.offset.expand(2, -1), atol=1e-5)
    assert torch.allclose(network(images)[0], target)
    assert torch.allclose(network(images, is_source=True)[0], source)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@pytest.mark.parametrize(
    ("wrapper", "prefix"), [("net", ""), ("state_dict", "module.backbone."), (None, "_orig_mod.")]
)
def test_wrapped_weights_load_completely_or_raise(tmp_path, name, wrapper, prefix):
    reference, path = timm.create_model(name, num_classes=7), tmp_path / "weights.ckpt"
    weights = {prefix + key: value for key, value in reference.state_dict().items()}

    def save_and_load_weights(tensors):
        torch.save({wrapper: tensors, "epoch": 3, "args": Namespace(lr=1)} if wrapper else tensors, path)
        return build_model(name, weights=path, frozen=True).frozen.body

    for key, value in save_and_load_weights(weights).named_parameters():
        assert key == "pos_embed" or torch.equal(value, weights[prefix + key])
    last_body_key = [key for key in weights if key.endswith(".weight")][-2]
    with pytest.raises(ModelError, match="lacks 1 of the weights"):
        save_and_load_weights({key: value for key, value in weights.items() if key != last_body_key})
    extra_key = prefix + ("blocks" if "vit" in name else "layer1") + ".99.bn.weight"
    with pytest.raises(ModelError, match="larger network"):
        save_and_load_weights(weights | {extra_key: torch.ones(1)})


def test_hub_model_is_rebuilt_without_the_hub(tmp_path, monkeypatch):
    reference = timm.create_model(
        "test_resnet", pretrained_cfg_overlay={"crop_mode": "squash", "input_size": (3, 48, 48)}
    )
    timm.models._hub.save_for_hf(reference, tmp_path, safe_serialization=True)
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: str(tmp_path / filename)
    )
    model = build_model("hf-hub:someone/net", pretrained=True, frozen=True, image_size=None)
    assert torch.equal(model.frozen.body.conv1[0].weight, reference.conv1[0].weight)
    assert (model.architecture.image_size, model.architecture.crop_mode) == (48, "squash")
    monkeypatch.setattr("timm.models._hub.hf_hub_download", None)
    Classifier(model.architecture).load_state_dict(model.state_dict())
