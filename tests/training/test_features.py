import shutil
from collections import Counter

import pytest
import torch
from helpers import (
    build_linear_probe_argv,
    compute_max_score_difference,
    read_rows,
    run_prediction,
    run_script,
    write_rows,
)

from models import Encoder
from training import heatmaps

pytestmark = pytest.mark.usefixtures("tiny_resnet")


def test_each_image_is_encoded_once_across_tasks_and_cohorts(small_manifest, tmp_path, monkeypatch):
    batch_sizes, scale_input = [], Encoder.scale_input
    monkeypatch.setattr(Encoder, "scale_input", lambda self, x: batch_sizes.append(len(x)) or scale_input(self, x))
    monkeypatch.setattr(heatmaps, "compute_average_image", lambda *_, **__: {})  # it encodes a sample of fixed size
    rows = read_rows(small_manifest)
    counts = Counter(row["split"] for row in rows)
    last_row = [row for row in rows if row["split"] == "train"][-1]
    subset = write_rows(tmp_path / "subset.csv", [row for row in rows if row != last_row])
    run_script(*build_linear_probe_argv(subset, tmp_path / "unflipped"))
    assert sum(batch_sizes) == len(rows) - 1
    run_script(*build_linear_probe_argv(subset, tmp_path / "a"), "--recipe", "paper")
    assert sum(batch_sizes) == 4 * (counts["train"] - 1) + counts["val"] + counts["test"]

    batch_sizes.clear()
    renamed_rows = [row | {"path": shutil.copy(row["path"], tmp_path / f"{i}.png")} for i, row in enumerate(rows)]
    renamed = write_rows(tmp_path / "renamed.csv", renamed_rows)
    run_script("train_mip", *build_linear_probe_argv(renamed, tmp_path / "default")[1:])
    assert sum(batch_sizes) == 1
    stable_flags = "--initialization random --optimizer sgd".split()  # these amplify no rounding error
    run_script("train_mip", *build_linear_probe_argv(renamed, tmp_path / "b")[1:], *stable_flags)
    assert sum(batch_sizes) == 4  # the flips of the one new image

    for block in tmp_path.glob("image-cache/*/features-*/*.npz"):
        content = block.read_bytes()
        block.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    run_script("train_mip", *build_linear_probe_argv(renamed, tmp_path / "c")[1:], *stable_flags)
    assert compute_max_score_difference(tmp_path / "b/test.csv", tmp_path / "c/test.csv") < 1e-5


@pytest.mark.parametrize("name", ["sip", "mip"])
def test_small_images_are_scored_in_fp32(name, trained_run_directory, manifest, tmp_path):
    risks = run_prediction(
        trained_run_directory / name, manifest, tmp_path / "risks.csv", "--split", "test", "--precision", "bf16"
    )
    assert compute_max_score_difference(trained_run_directory / name / "test.csv", risks) < 1e-5


def test_bf16_changes_risks_by_less_than_0_01_at_224_px(trained_run_directory, manifest, tmp_path):
    saved = torch.load(trained_run_directory / "sip/model.pt", weights_only=True)
    saved["preprocessing"]["image_size"] = 224
    torch.manual_seed(0)
    saved["state_dict"]["head.linear.weight"].normal_(0, 0.05)  # so that the risks depend on the features
    saved["state_dict"]["head.linear.bias"].zero_()
    torch.save(saved, tmp_path / "model.pt")
    table = write_rows(tmp_path / "scans.csv", read_rows(manifest)[:2])
    fp32, bf16 = (
        run_prediction(tmp_path / "model.pt", table, tmp_path / f"{precision}.csv", "--precision", precision)
        for precision in ("fp32", "bf16")
    )
    assert 0 < compute_max_score_difference(fp32, bf16) < 0.01
