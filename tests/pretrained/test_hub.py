"""--init hf:NAME, on tiny models with random weights and against transformers' outputs."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from helpers import (
    SMALL_RUN_FLAGS,
    compute_max_score_difference,
    get_error_message,
    load_encoder,
    read_state_dict,
    run_prediction,
    run_ranks,
    run_script,
)
from PIL import Image

import augment
import models
from inference import heatmaps
from pretrained.sources import compute_encoder_digest
from utils.cli import InputError

VIT = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=64, patch_size=16)
VIT_MLP = VIT | dict(intermediate_size=32)
TOWERS = dict(vision_config=VIT_MLP, text_config=dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2))
CONFIGS = {
    "vit": VIT_MLP,
    "vit classifier": VIT_MLP,
    "vit grey": VIT_MLP | dict(num_channels=1),
    "vit_mae": VIT_MLP,
    "dinov2": VIT,
    "dinov2 swiglu": VIT | dict(use_swiglu_ffn=True),
    "dinov2_with_registers": VIT,
    "swin": dict(image_size=64, embed_dim=8, depths=[2, 2, 1], num_heads=[1, 2, 2], window_size=4),
    "convnext": dict(num_stages=3, hidden_sizes=[8, 8, 16], depths=[1, 1, 1]),
    "resnet classifier": dict(embedding_size=8, hidden_sizes=[8, 8, 16], depths=[1, 1, 1]),
    "clip": TOWERS,
    "siglip": TOWERS,
}
PROCESSOR = dict(size={"height": 64, "width": 64}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.25, 0.3])
IMAGES = 255 * torch.rand(2, 1, 96, 96, generator=torch.Generator().manual_seed(0))


def save_hub_model(name, directory, processor=PROCESSOR):
    """Returns the transformers model, and its value of --init."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.split()[0], **CONFIGS[name])
    model_class = transformers.AutoModelForImageClassification if "classifier" in name else transformers.AutoModel
    network = model_class.from_config(config).eval()
    network.save_pretrained(directory)
    if processor:
        (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return network, f"hf:{directory}"


def compute_reference_features(name, network, images):
    mean, std = (torch.tensor(PROCESSOR[key]).view(3, 1, 1) for key in ("image_mean", "image_std"))
    x = ((images / 255 - mean) / std)[:, : 1 if "grey" in name else 3]
    network = getattr(network, "vision_model", network.base_model)
    if name == "vit_mae":
        network.config.mask_ratio = 0.0
    needs_interpolation = name.startswith(("vit", "clip", "siglip")) and x.shape[-1] != 64
    output = network(x, **{"interpolate_pos_encoding": True} if needs_interpolation else {})
    return output.last_hidden_state[:, 0] if name.startswith("vit") else output.pooler_output.flatten(1)


@pytest.mark.parametrize("size", [None, 96])
@pytest.mark.parametrize("name", CONFIGS)
def test_features_match_transformers_before_and_after_saving(name, size, tmp_path):
    network, source = save_hub_model(name, tmp_path)
    encoder, images = load_encoder(source, image_size=size).eval(), IMAGES[..., : size or 64, : size or 64]
    expected = compute_reference_features(name, network, images)
    assert (encoder.input_size, encoder.width, encoder.equalised) == (size or 64, expected.shape[1], False)
    torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=1e-4)
    models.save(models.SingleImageModel(encoder, ["a"]), tmp_path)
    torch.testing.assert_close(models.load(tmp_path).encoder(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_weights_come_from_the_file_keep_its_names_and_all_train(name, tmp_path):
    """The file's names are the ones that every version of transformers reads."""
    _, source = save_hub_model(name, tmp_path)
    encoder, stored = load_encoder(source), safetensors.torch.load_file(tmp_path / "model.safetensors")
    prefix = f"{name.split()[0]}." if "classifier" in name else ""
    for key, value in encoder.state_dict().items():
        assert torch.equal(value, stored[prefix + key.removeprefix("features.")])
    encoder(IMAGES[..., :64, :64]).sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.parameters() if parameter.requires_grad)
    assert sum(not parameter.requires_grad for parameter in encoder.parameters()) <= 1


def test_heatmap_under_attention_pooling_is_of_the_last_hidden_state(tmp_path):
    network, source = save_hub_model("siglip", tmp_path)
    encoder, x, feature_gradient = load_encoder(source).eval(), IMAGES[:1, :, :64, :64], torch.randn(16)
    output = network.vision_model(encoder.scale_input(x))
    [gradient] = torch.autograd.grad(output.pooler_output[0], output.last_hidden_state, feature_gradient)
    expected = (output.last_hidden_state * gradient).sum(2).view(4, 4)
    torch.testing.assert_close(heatmaps.compute_contributions(encoder, x, feature_gradient), expected)


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "siglip"])  # its random attention mixes regions
def test_heatmap_locates_the_only_region_that_differs(name, tmp_path):
    encoder = load_encoder(save_hub_model(name, tmp_path)[1]).eval().requires_grad_(False)
    plain = torch.full((1, 1, 64, 64), 128.0)
    marked = plain.clone()
    marked[..., 16:32, 48:64] = IMAGES[0, 0, :16, :16]
    gradient = (encoder(marked) - encoder(plain))[0]
    plain_cells, marked_cells = (heatmaps.compute_contributions(encoder, x, gradient) for x in (plain, marked))
    peak = divmod((marked_cells - plain_cells).abs().argmax().item(), len(plain_cells))
    assert peak == pytest.approx((1, 3), abs=1 if "resnet" in name else 0)  # its receptive field is wide


@pytest.mark.parametrize("naming", ["module", "hub"])
@pytest.mark.parametrize("name", ["dinov2", "dinov2 swiglu", "dinov2_with_registers"])
def test_version_2_file_loads_whichever_names_it_has(name, naming, tmp_path):
    network, _ = save_hub_model(name, tmp_path)
    state = network.state_dict() if naming == "module" else safetensors.torch.load_file(tmp_path / "model.safetensors")
    scaling = {key: [255 * value for value in PROCESSOR[f"image_{key}"]] for key in ("mean", "std")}
    saved = dict(format_version=2, kind="moco", labels=[], options={}, task=None, clinical_columns=[])
    saved["arch"] = json.loads((tmp_path / "config.json").read_text()) | {"input_size": 64}
    saved["preprocessing"] = scaling | {"image_size": 64, "equalised": True}
    saved["state_dict"] = {f"encoder.features.{key}": value for key, value in state.items()}
    torch.save(saved, tmp_path / "model.pt")
    expected = compute_reference_features(name, network, IMAGES)
    for encoder in (models.load(tmp_path).encoder, load_encoder(str(tmp_path)).eval()):
        torch.testing.assert_close(encoder(IMAGES), expected, atol=1e-4, rtol=1e-4)
    stored_names = safetensors.torch.load_file(tmp_path / "model.safetensors").keys()
    assert models.read_checkpoint(tmp_path / "model.pt")["state_dict"].keys() == {
        f"encoder.features.{key}" for key in stored_names
    }


def test_masked_image_model_with_mean_pooling_gives_the_normalised_mean_of_its_patches(tmp_path):
    network = transformers.BeitForMaskedImageModeling(transformers.BeitConfig(**VIT_MLP, use_mean_pooling=True)).eval()
    network.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    encoder, images = load_encoder(f"hf:{tmp_path}").eval(), IMAGES[..., :64, :64]
    patches = network.beit(encoder.scale_input(images)).last_hidden_state[:, 1:]
    expected = torch.nn.functional.layer_norm(patches.mean(1), [16], eps=network.config.layer_norm_eps)
    models.save(models.RiskModel(encoder, []), tmp_path)
    torch.testing.assert_close(models.load(tmp_path).encoder(images), expected, atol=1e-4, rtol=1e-4)


def test_revision_is_used_and_recorded(tmp_path, monkeypatch):
    """On a cache of the hub with two commits, offline."""
    repository, commits = tmp_path / "models--lab--encoder", {"main": "a" * 40, "v1": "b" * 40}
    (repository / "refs").mkdir(parents=True)
    for (revision, commit), name in zip(commits.items(), ("vit", "dinov2"), strict=True):
        save_hub_model(name, repository / "snapshots" / commit)
        (repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(transformers.utils.hub, "TRANSFORMERS_CACHE", str(tmp_path), raising=False)  # version 4
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for suffix, name, commit in [("", "vit", "a"), ("@v1", "dinov2", "b"), ("@" + "b" * 40, "dinov2", "b")]:
        models.save(models.RiskModel(load_encoder(f"hf:lab/encoder{suffix}"), []), tmp_path)
        arch = models.load(tmp_path).encoder.arch
        assert (arch["model_type"], arch["repository"], arch["revision"]) == (name, "lab/encoder", commit * 40)
    with pytest.raises(InputError, match="cannot get lab/encoder"):
        load_encoder("hf:lab/encoder@v2")


@pytest.mark.parametrize("processor", [None, {"size": 64}, PROCESSOR | {"rescale_offset": True}])
def test_scaling_is_required_unless_the_preprocessor_states_it(processor, tmp_path):
    _, source = save_hub_model("vit", tmp_path, processor)
    with pytest.raises(InputError, match="pass --scaling"):
        load_encoder(source)
    encoder = load_encoder(source, scaling=["100", "50"])
    assert (encoder.input_size, encoder.mean[0].item(), encoder.std[0].item()) == (64, 100, 50)


def test_unusable_models_are_rejected(tmp_path):
    def assert_rejected(expected, source, **options):
        with pytest.raises(InputError, match=expected):
            load_encoder(source, **options)

    _, source = save_hub_model("vit", tmp_path)
    assert_rejected("omit --arch", source, arch="resnet18")
    assert_rejected("omit @main", f"{source}@main")
    assert_rejected("cannot encode an image of 8 px .* --image-size", source, image_size=8)
    config = json.loads((tmp_path / "config.json").read_text())
    for change, expected in [
        ({"num_hidden_layers": 3}, "lacks the weight"),
        ({"intermediate_size": 8}, "cannot be loaded"),
        ({"model_type": "bert"}, "no vision encoder"),
        ({"model_type": "custom", "auto_map": {"AutoModel": "code.Model"}}, "remote code is never run"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        assert_rejected(expected, source)
    (tmp_path / "config.json").write_text("{")
    assert_rejected("config.json is damaged", source)


@pytest.mark.parametrize("name", ["swin", "dinov2 swiglu"])
def test_pretraining_finetuning_and_prediction_need_only_the_model_file(name, small_manifest, tmp_path):
    _, source = save_hub_model(name, tmp_path / "hub")
    flags, moco, run = ["--data", small_manifest, *SMALL_RUN_FLAGS[2:]], tmp_path / "moco", tmp_path / "run"
    assert "omit --arch" in get_error_message("train_mip", *flags, "--init", source, "--arch", "resnet18", "--out", run)
    run_script("moco_pretrain", *flags, "--init", source, "--lr", 1e-4, "--out", moco)
    shutil.rmtree(tmp_path / "hub")
    digests = {compute_encoder_digest(load_encoder(str(file))) for file in moco.glob("*.pt")}
    assert len(digests) == 1

    argv = ["train_mip", *flags, "--init", moco, "--keep-epoch", "last", "--out", run]
    run_script(*argv)
    before, after = read_state_dict(moco / "model.pt"), read_state_dict(run / "model.pt")
    assert sum(not torch.equal(value, after[key]) for key, value in before.items()) > len(before) / 2
    (run / "model.pt").unlink()
    run_script(*argv)  # from checkpoint.pt
    torch.testing.assert_close(read_state_dict(run / "model.pt"), after)
    assert str(tmp_path).encode() not in (run / "model.pt").read_bytes()
    heatmap_flags = ["--split", "test", "--heatmaps", tmp_path / "maps"]
    assert "--freeze-stages needs" in get_error_message(*argv, "--freeze-stages", 1, "--out", tmp_path / "frozen")
    risks = run_prediction(run / "model.pt", small_manifest, tmp_path / "risks.csv", *heatmap_flags)
    assert compute_max_score_difference(run / "test.csv", risks) < 1e-5
    assert any(tmp_path.glob("maps/*.png"))


def test_frozen_mode_leaves_a_hub_encoder_unchanged(small_manifest, tmp_path):
    _, source = save_hub_model("clip", tmp_path / "hub")
    flags = ["--data", small_manifest, *SMALL_RUN_FLAGS, "--mode", "cl", "--init", source]
    run_script("finetune_single", *flags, "--out", tmp_path / "run")
    (tmp_path / "run/model.pt").rename(tmp_path / "model.pt")
    sources = (source, str(tmp_path / "model.pt"), str(tmp_path / "run/checkpoint.pt"))
    assert len({compute_encoder_digest(load_encoder(source)) for source in sources}) == 1


def test_unused_parameters_do_not_block_two_ranks(small_manifest, tmp_path):
    _, source = save_hub_model("dinov2", tmp_path / "hub")
    flags = ["--data", small_manifest, *SMALL_RUN_FLAGS, "--batch-size", 8, "--init", source, "--out", tmp_path / "run"]
    assert run_ranks("finetune_single", *flags) == [0, 0]
    risks = run_prediction(tmp_path / "run", small_manifest, tmp_path / "risks.csv")
    assert compute_max_score_difference(tmp_path / "run/val.csv", risks) < 1e-5


def test_downloaded_dinov2_matches_its_preprocessor_and_model():
    name = "facebook/dinov2-small"
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
    except OSError:
        pytest.skip("huggingface.co cannot be reached")
    encoder = load_encoder(f"hf:{name}@main").eval()
    image = torch.randint(256, (224, 224), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    inputs = processor(Image.fromarray(image.numpy()), do_resize=False, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output
    actual = encoder(augment.plain_view(image[None, None], encoder.input_size, encoder.equalised))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
