"""COVID-GMIC through the scripts."""

import pytest
import torch
from helpers import (
    SMALL_RUN_FLAGS,
    compute_max_score_difference,
    get_error_message,
    read_rows,
    read_summary,
    run_prediction,
    run_script,
)

import models
from imaging.cache import get_cache_side

pytestmark = pytest.mark.usefixtures("tiny_resnet")


def test_gmic_trains_transfers_predicts_and_draws_saliency(small_manifest, tmp_path):
    flags = ["--data", small_manifest, *SMALL_RUN_FLAGS, "--image-size", 64, "--arch", "gmic", "--keep-epoch", "last"]
    source, run = tmp_path / "source", tmp_path / "run"
    assert "--mode cl" in get_error_message("finetune_single", *flags, "--mode", "cl", "--out", source)
    assert "finetune_single.py" in get_error_message("train_mip", *flags, "--out", source)
    run_script("finetune_single", *flags, "--labels", "icu_ever", "--out", source)
    run_script("finetune_single", *flags, "--init", source, "--lr", 0, "--initialization", "zero", "--out", run)
    before, after = (models.load(directory).encoder.features for directory in (source, run))
    assert (
        torch.equal(before.attention.V.weight, after.attention.V.weight)
        and after.saliency_layer.out_channels == len(models.load(run).labels) > 1
    )

    heatmap_flags = ["--split", "val", "--heatmaps", tmp_path / "maps"]
    risks = run_prediction(source, small_manifest, tmp_path / "risks.csv", *heatmap_flags)
    assert compute_max_score_difference(risks, source / "val.csv") < 1e-4
    assert len(read_rows(tmp_path / "maps/index.csv")) == len(list(tmp_path.glob("maps/*.png"))) == 5


def test_gmic_has_its_defaults_however_it_is_chosen_and_never_keeps_untrained_layers(small_manifest, tmp_path):
    resnet, first, second = tmp_path / "resnet", tmp_path / "first", tmp_path / "second"
    flags = ["--data", small_manifest, *SMALL_RUN_FLAGS, "--image-size", 96, "--labels", "any_ever", "--lr", 0.1]
    run_script("finetune_single", *flags, "--arch", "resnet18", "--mode", "cl", "--out", resnet)
    flags += ["--arch", "gmic", "--init", resnet, "--initialization", "regression"]
    assert "untrained" in get_error_message("finetune_single", *flags, "--keep-epoch", 0, "--out", first)
    run_script("finetune_single", *flags, "--out", first)
    assert read_summary(first)["kept_epoch"] == 1 and "GMIC" in read_summary(first)["stored_classifier_note"]

    run_script("finetune_single", *flags[:-6], "--init", first, "--task", "findings", "--out", second)
    assert read_summary(second)["settings"]["batch_size"] == 8 and read_summary(second)["initialization"] == "zero"
    assert (tmp_path / "image-cache/96px").exists() and get_cache_side(models.load(second).encoder) == 96
