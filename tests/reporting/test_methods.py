"""The methods paragraph describes what ran. The runs here are really trained, on a few synthetic images."""

import json

import pytest
from helpers import read_summary, run_script
from report_checks import read_report, run_evaluate

REGRESSION = "logistic regression was fitted to convergence"
NO_HISTORY = "This model does not use earlier scans"


@pytest.fixture
def flags(manifest, tiny_densenet):
    return ["--data", manifest, "--image-size", 32, "--precision", "fp32", "--workers", 0, "--device", "cpu"]


def describe_run(script, out, *flags):
    run_script(script, *flags, "--out", out)
    run_evaluate(out, "--labels", "any_ever")
    return read_report()


def test_fine_tuning_is_described_from_its_summary_alone(flags, tmp_path):
    report = describe_run(
        "finetune_single", "ft", *flags, "--mode", "ft", "--epochs", 1, "--keep-epoch", "last", "--seed", 7
    )
    assert "Training ran for 1 epoch, from a classifier at zero. Epoch 1 was kept, fixed in advance." in report
    assert "seed 7" in report and "started from random weights" in report
    assert REGRESSION not in report and NO_HISTORY not in report and str(tmp_path) not in report

    config = json.loads((tmp_path / "ft/config.json").read_text())
    (tmp_path / "ft/config.json").write_text(json.dumps(config | dict(mode="cl", seed=8, epochs=0)))
    run_evaluate("ft", "--labels", "any_ever")
    assert read_report() == report

    summary = read_summary(tmp_path / "ft")
    older_keys = ["versions", "device", "precision", "arch", "kept_epoch", "scans", "left_out", "pretrained_on"]
    (tmp_path / "ft/summary.json").write_text(json.dumps({key: summary[key] for key in older_keys}))
    run_evaluate("ft")
    assert "did not record its settings" in read_report() and "seed 8" not in read_report()


@pytest.mark.parametrize("kept_epoch", [0, 1])
def test_a_multi_image_model_says_if_it_ignores_earlier_scans(flags, kept_epoch):
    report = describe_run("train_mip", "mip", *flags, "--mode", "cl", "--epochs", 1, "--keep-epoch", kept_epoch)
    assert REGRESSION in report and (NO_HISTORY in report.partition("\n## ")[0]) == (kept_epoch == 0)


def test_a_solved_classifier_is_described_without_optimizer_settings(flags):
    report = describe_run("finetune_single", "cl", *flags, "--mode", "cl")
    assert REGRESSION in report and "There was no gradient training" in report and "batch size" not in report
