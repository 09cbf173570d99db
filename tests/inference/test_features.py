import shutil

import numpy as np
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

from inference import features, heatmaps
from models import Encoder

pytestmark = pytest.mark.usefixtures("tiny_resnet")


def test_each_image_is_encoded_once_across_tasks_and_cohorts(small_manifest, tmp_path, monkeypatch):
    batch_sizes, scale_input = [], Encoder.scale_input
    monkeypatch.setattr(Encoder, "scale_input", lambda self, x: batch_sizes.append(len(x)) or scale_input(self, x))
    monkeypatch.setattr(heatmaps, "compute_average_image", lambda *_, **__: {})  # it encodes a sample of fixed size
    rows = read_rows(small_manifest)
    monkeypatch.setattr(features, "_encode_test_image", lambda *_: np.ones(1))
    last_row = [row for row in rows if row["split"] == "train"][-1]
    subset = write_rows(tmp_path / "subset.csv", [row for row in rows if row != last_row])
    run_script(*build_linear_probe_argv(subset, tmp_path / "unflipped"))
    assert sum(batch_sizes) == len(rows) - 1

    batch_sizes.clear()
    renamed_rows = [row | {"path": shutil.copy(row["path"], tmp_path / f"{i}.png")} for i, row in enumerate(rows)]
    renamed = write_rows(tmp_path / "renamed.csv", renamed_rows)
    run_script("train_mip", *build_linear_probe_argv(renamed, tmp_path / "default")[1:])
    assert sum(batch_sizes) == 1
    stable_flags = "--initialization random --optimizer sgd".split()  # these amplify no rounding error
    run_script("train_mip", *build_linear_probe_argv(renamed, tmp_path / "b")[1:], *stable_flags)
    assert sum(batch_sizes) == 1

    for block in tmp_path.glob("image-cache/*/features-*/*.npz"):
        content = block.read_bytes()
        block.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    run_script("train_mip", *build_linear_probe_argv(renamed, tmp_path / "c")[1:], *stable_flags)
    assert compute_max_score_difference(tmp_path / "b/test.csv", tmp_path / "c/test.csv") < 1e-5


@pytest.mark.parametrize("name", ["sip", "mip"])
def test_risks_are_always_computed_in_fp32(name, trained_run_directory, manifest, tmp_path):
    risks = run_prediction(
        trained_run_directory / name, manifest, tmp_path / "risks.csv", "--split", "test", "--precision", "bf16"
    )
    assert compute_max_score_difference(trained_run_directory / name / "test.csv", risks) < 1e-5


@pytest.mark.parametrize("arch", ["densenet121", "densenet161"])
@torch.no_grad()
def test_folded_dense_blocks_match_torchvisions(arch, full_densenet):
    torch.manual_seed(0)
    encoder, x = Encoder(arch=arch).double(), 255 * torch.rand(2, 1, 32, 32).double()
    for parameter in encoder.parameters():
        parameter += 0.5 * torch.randn_like(parameter) * (parameter.ndim == 1)  # some scales become negative
    encoder(x)  # moves the running statistics
    encoder.features.denseblock2.denselayer1.relu2 = torch.nn.GELU()
    folded = features.fold_dense_blocks(encoder.eval())
    assert [type(block) for block in folded.features].count(features.FoldedDenseBlock) == 3
    assert not any(isinstance(block, features.FoldedDenseBlock) for block in encoder.features)
    torch.testing.assert_close(folded(x), encoder(x))
