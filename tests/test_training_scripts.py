"""What moco_pretrain.py, finetune_single.py and train_mip.py learn, and what they leave unchanged."""

import math
import types

import numpy as np
import pytest
import torch
from helpers import (
    FINETUNING_SCRIPTS,
    RESNET_RUN_FLAGS,
    SMALL_RUN_FLAGS,
    compute_max_score_difference,
    get_error_message,
    read_log,
    read_rows,
    read_state_dict,
    run_prediction,
    run_script,
    write_rows,
)
from PIL import Image

import augment
import finetune_single
import moco_pretrain
import models
import train_mip
from models import Encoder
from pretrained.sources import Pretrained
from training import acceleration, config, distributed, probe

pytestmark = pytest.mark.usefixtures("tiny_resnet")


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """A minimal manifest of 48 scans. The label, missing for some, is the direction of an image's stripes."""
    directory, rng, rows = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0), []
    for i in range(48):
        pattern = np.indices((32, 32))[i % 2] // 4 % 2
        Image.fromarray((100 * pattern + rng.integers(0, 100, (32, 32))).astype(np.uint8)).save(directory / f"{i}.png")
        label = ["no", "yes"][i % 2] if i % 7 else ""
        split = "train" if i < 32 else "val"
        rows.append({"path": directory / f"{i}.png", "patient_id": i, "split": split, "Custom Label": label})
    return write_rows(directory / "m.csv", rows)


def test_moco_learns_to_match_views(tiny_densenet, tmp_path):
    """Against a run at --lr 0, which has the same views and initial weights. Each image has a distinct pattern."""
    (images := tmp_path / "images").mkdir()
    for i, quarter in enumerate(np.random.default_rng(0).integers(256, size=(32, 3, 3), dtype=np.uint8)):
        Image.fromarray(np.pad(quarter, (0, 3), "symmetric")).resize((36, 36), Image.Resampling.NEAREST).save(
            images / f"{i}.png"
        )
    flags = ["--data", images, *SMALL_RUN_FLAGS, "--mlp", "--temperature", 0.15, "--min-area", 0.95]
    flags += "--epochs 25 --queue-size 32 --momentum 0.8".split()
    for lr in (0, 0.03):
        run_script("moco_pretrain", *flags, "--lr", lr, "--out", tmp_path / f"lr-{lr}")
    untrained, trained = (read_log(tmp_path / f"lr-{lr}")[-5:] for lr in (0, 0.03))
    assert np.mean([line["loss"] for line in trained]) < 0.6 * np.mean([line["loss"] for line in untrained])
    assert np.mean([line["top1"] for line in trained]) > np.mean([line["top1"] for line in untrained])
    assert trained[-1]["chance"] == 1 / 33


def test_collapsed_moco_stops_early_and_writes_no_model(small_manifest, tmp_path, monkeypatch):
    """The paper's flags collapse the head within a few steps. The least number of images for the check is lowered."""
    monkeypatch.setattr(probe, "MIN_IMAGES_FOR_COLLAPSE", 100)
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, *"--epochs 200 --batch-size 10 --probe-every 0".split()]
    message = get_error_message("moco_pretrain", *flags, "--recipe", "paper", "--out", tmp_path / "run")
    assert "collapsed" in message and "--mlp" in message and not (tmp_path / "run/model.pt").exists()
    assert len(read_log(tmp_path / "run")) < 6


def test_default_moco_does_not_collapse_on_a_small_data_set(small_manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "MIN_IMAGES_FOR_COLLAPSE", 100)
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, *"--epochs 5 --batch-size 10 --probe-every 0".split()]
    run_script("moco_pretrain", *flags, "--out", tmp_path / "run")
    assert read_log(tmp_path / "run")[-1]["chance"] == 1 / 16 and (tmp_path / "run/model.pt").exists()


def test_moco_rejects_too_few_images(manifest, tmp_path):
    table = write_rows(tmp_path / "one.csv", [{"path": read_rows(manifest)[0]["path"]}])
    message = get_error_message("moco_pretrain", "--data", table, *RESNET_RUN_FLAGS, "--out", tmp_path / "run")
    assert "batches of 4 images or more" in message


def test_single_image_model_learns_a_custom_label(tiny_densenet, stripes, tmp_path):
    flags = ["--labels", "Custom Label", *"--epochs 10 --batch-size 8 --lr 1e-3 --mode ft-ra".split()]
    run_script("finetune_single", "--data", stripes, *SMALL_RUN_FLAGS, *flags, "--out", tmp_path / "run")
    assert read_log(tmp_path / "run")[-1]["val_auc"] > 0.9


@pytest.mark.parametrize("variant", ["--precision bf16", "--precision fp16", "--batching patients --head hazard"])
def test_multi_image_model_learns(variant, tiny_densenet, stripes, tmp_path):
    rows = [
        row | {"patient_id": i // 4 * 2 + i % 2, "hours": i, "any_24h": row["Custom Label"]}
        for i, row in enumerate(read_rows(stripes))
    ]
    flags = ["--data", write_rows(tmp_path / "m.csv", rows), *SMALL_RUN_FLAGS, *variant.split()]
    flags += "--epochs 8 --batch-size 8 --lr 1e-3 --dropout 0".split()
    run_script("train_mip", *flags, "--out", tmp_path / "run")
    last_epoch = read_log(tmp_path / "run")[-1]
    assert 0 < last_epoch["loss"] < 0.4  # the base rate gives log(2) = 0.69
    assert last_epoch["val_auc"] > 0.9


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_cl_mode_leaves_the_encoder_unchanged(script, trained_run_directory, manifest, tmp_path):
    flags = [
        "--data",
        manifest,
        *SMALL_RUN_FLAGS,
        "--init",
        trained_run_directory / "moco",
        "--cache",
        trained_run_directory / "image-cache",
    ]
    flags += "--mode cl --epochs 2 --no-test".split()
    run_script(script, *flags, "--out", tmp_path / "a")
    before, after = read_state_dict(trained_run_directory / "moco/model.pt"), read_state_dict(tmp_path / "a/model.pt")
    assert all(torch.equal(value, after[key]) for key, value in before.items())
    run_script(script, *flags, "--fold", 3, "--optimizer", "sgd", "--out", tmp_path / "b")
    assert not (tmp_path / "b/test.csv").exists()
    risks = run_prediction(tmp_path / "b", manifest, tmp_path / "risks.csv")
    assert compute_max_score_difference(tmp_path / "b/val.csv", risks) < 1e-4


def test_batchnorm_counts_each_step_once(trained_run_directory, manifest):
    step_count = math.ceil(sum(row["split"] == "train" for row in read_rows(manifest)) / 32)
    before, after = (
        read_state_dict(trained_run_directory / "moco/model.pt"),
        read_state_dict(trained_run_directory / "sip/model.pt"),
    )
    assert {(after[name] - before[name]).item() for name in before if "tracked" in name} == {0, step_count}


@pytest.mark.parametrize("precision, max_images", [("fp32", 8), ("bf16", 16)])
def test_mip_bounds_images_per_pass(precision, max_images, tiny_densenet, small_manifest, tmp_path, monkeypatch):
    encode_images, batch_sizes = Encoder.encode_images, []

    def record_batch_size(encoder, images):
        if encoder.training:
            batch_sizes.append(len(images))
        return encode_images(encoder, images)

    monkeypatch.setattr(Encoder, "encode_images", record_batch_size)
    monkeypatch.setattr(acceleration, "CPU_PIXELS_PER_SEQUENCE", 32**2)
    flags = ["--precision", precision, "--batch-size", 8, "--batching", "sequences"]
    run_script("train_mip", "--data", small_manifest, *SMALL_RUN_FLAGS, *flags, "--out", tmp_path / "run")
    assert max_images / 2 < max(batch_sizes) <= max_images


def resolve_flags(script, flags, out):
    args = script.parse_args(["--data", "m.csv", "--out", str(out), *flags.split()])
    encoder = types.SimpleNamespace(arch="densenet121", arch_name="densenet121", input_size=224)
    return script.select_flags(args, Pretrained(encoder, "file"))._asdict()


@pytest.mark.parametrize(
    "script, flags, expected",
    [
        (finetune_single, "--task findings", dict(epochs=10, lr=1e-3, batch_size=64, schedule="step")),
        (finetune_single, "--mode cl", dict(epochs=5, schedule="cosine")),
        (finetune_single, "--mode ft", dict(epochs=20, schedule="cosine")),
        (finetune_single, "--mode ft-ra", dict(epochs=40, schedule="cosine")),
        (train_mip, "", dict(epochs=50, lr=1e-3, batch_size=32, dropout=0.5, pooling="sum", batching="sequences")),
    ],
)
def test_paper_recipe_has_the_papers_settings(script, flags, expected, tmp_path):
    expected = expected | dict(optimizer="adam", weight_decay=1e-5, keep_epoch="last", initialization="random")
    expected["freeze_stages"] = 0
    assert expected.items() <= resolve_flags(script, f"--recipe paper --init imagenet {flags}", tmp_path).items()


def select_moco_defaults(init, recipe, image_count):
    args = moco_pretrain.parse_args(["--data", "m.csv", "--out", "run", "--init", init, "--recipe", recipe])
    encoder, device = models.Encoder(arch="resnet18"), torch.device("cuda")
    defaults = moco_pretrain.select_defaults(args, encoder, image_count, device, 8)
    return config.resolve_flags(args, encoder, defaults)._asdict()


@pytest.mark.parametrize("init, expected", [("imagenet", (2, 0.03)), ("scratch", (0, 0.01))])
def test_moco_on_a_small_data_set_freezes_only_pretrained_stages(init, expected):
    flags = select_moco_defaults(init, "default", 2000)
    assert (flags["freeze_stages"], flags["lr"]) == expected


def test_moco_has_the_papers_settings_and_crop_probability(small_manifest, tmp_path, monkeypatch):
    expected = dict(queue_size=65536, weight_decay=1e-4, min_area=0.2, mlp=False, freeze_stages=0, batch_size=1024)
    for recipe, image_count in (("paper", 100), ("default", 377_110)):
        assert expected.items() <= select_moco_defaults("imagenet", recipe, image_count).items()
    crop_images, is_cropped = augment.crop_images, []
    monkeypatch.setattr(
        augment,
        "crop_images",
        lambda x, boxes, *a, **k: is_cropped.extend(boxes[:, 2:].prod(1) < 1) or crop_images(x, boxes, *a, **k),
    )
    flags = ["--data", small_manifest, *RESNET_RUN_FLAGS, "--probe-every", 0, "--epochs", 2]
    run_script("moco_pretrain", *flags, "--recipe", "paper", "--out", tmp_path / "run")
    assert np.mean(is_cropped) == pytest.approx(0.5, abs=0.15)


def test_paper_recipe_has_a_random_classifier_no_skip_connection_and_unsorted_risks(small_manifest, tmp_path):
    flags = [*RESNET_RUN_FLAGS, *"--recipe paper --mode cl --lr 0".split()]
    run_script("train_mip", "--data", small_manifest, *flags, "--out", tmp_path / "run")
    model = models.load(tmp_path / "run")
    assert model.skip is None and model.head.linear.weight.std().item() == pytest.approx(1 / 192**0.5, rel=0.1)
    logits = torch.randn(5, len(model.labels), dtype=torch.float64)
    torch.testing.assert_close(model.head.compute_risks(logits), logits.sigmoid())


@pytest.mark.parametrize("script", [finetune_single, train_mip])
@pytest.mark.parametrize("flag", ["--keep-epoch best", "--initialization regression", "--recipe default"])
def test_flag_at_its_default_value_changes_nothing(script, flag, tmp_path):
    flags = "--mode cl --fold none"
    assert resolve_flags(script, f"{flags} {flag}", tmp_path) == resolve_flags(script, flags, tmp_path)


@pytest.mark.parametrize("world_size, batch_size", [(2, 14), (8, 8)])
def test_synchronised_batchnorm_gets_equal_and_bounded_parts_on_all_ranks(
    world_size, batch_size, tiny_densenet, small_manifest, tmp_path, monkeypatch
):
    """The first and the last rank are simulated in turn, without collectives. Rank 7 of 8 has empty shards."""
    encode_images, batch_sizes = Encoder.encode_images, {0: [], world_size - 1: []}

    def record_batch_size(encoder, images):
        batch_sizes[rank].extend([len(images)] * encoder.training)
        return encode_images(encoder, images)

    monkeypatch.setattr(Encoder, "encode_images", record_batch_size)
    monkeypatch.setattr(acceleration, "CPU_PIXELS_PER_SEQUENCE", 32**2)
    monkeypatch.setattr(torch.nn.SyncBatchNorm, "convert_sync_batchnorm", lambda model: model)
    monkeypatch.setattr(train_mip, "DistributedDataParallel", lambda model, **_: model)
    table = write_rows(tmp_path / "m.csv", read_rows(small_manifest)[::-1])  # the first scan has a long history
    for rank in batch_sizes:
        mocks = dict(get_rank=lambda rank=rank: rank, get_world_size=lambda: world_size)
        mocks["needs_sync_batchnorm"] = lambda *_: True
        monkeypatch.setattr(train_mip, "distributed", types.SimpleNamespace(**vars(distributed) | mocks))
        flags = ["--batch-size", batch_size, "--batching", "sequences", "--out", tmp_path / f"rank-{rank}"]
        run_script("train_mip", "--data", table, *SMALL_RUN_FLAGS, *flags)
    first, last = batch_sizes.values()
    assert first == last and max(first) <= 8 and len(first) > 2
