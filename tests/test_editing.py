"""An edit to models.py or augment.py takes effect everywhere, also with a warm cache."""

import importlib.util
import itertools
import re
import sys
import types

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    compute_max_score_difference,
    get_error_message,
    get_prediction_error,
    read_rows,
    read_scores,
    run_prediction,
    run_script,
)

import augment
import data
import models

pytestmark = pytest.mark.usefixtures("tiny_densenet")

DIFFS = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
EDITS = dict(zip(["loss", "augmentation", "sequence model", "backbone"], DIFFS, strict=True))
EDITS["encoder"] = (
    "-        return self.pool(self.features(self.scale_input(images))).to(self.mean.dtype)\n"
    "+        return self.pool(self.features(self.scale_input(images))).to(self.mean.dtype).tanh()\n"
)
EDITS["plain view"] = "-    x = resize_images(images, size)\n+    x = resize_images(images, size).clamp(max=150)\n"
COMMANDS = {
    "cl": "finetune_single --mode cl",
    "paper cl": "finetune_single --mode cl --recipe paper --epochs 1 --batch-size 8",
    "ft": "finetune_single --mode ft --epochs 1 --lr 1e-3 --batch-size 8",
    "mip cl": "train_mip --mode cl --epochs 1 --keep-epoch last --batch-size 8 --lr 1e-2",
    "mip ft": "train_mip --mode ft --epochs 1 --lr 1e-3 --batch-size 8",
}
UNUSED_EDITS = {("augmentation", "cl"), ("augmentation", "mip cl")}
CASES = [(edit, name) for edit, name in itertools.product(EDITS, COMMANDS) if edit != "sequence model" or "mip" in name]


def apply_edit(diff, monkeypatch):
    """Give the functions and methods of both modules the code of their edited source, as a new process would have."""
    for module in (models, augment):
        source = importlib.util.find_spec(module.__name__).loader.get_source(module.__name__)
        for removed, added in re.findall(r"^-(.*\n)((?:\+.*\n)*)", diff, re.M):
            source = source.replace(removed, re.sub(r"(?m)^\+", "", added))
        edited = types.ModuleType("edited")
        monkeypatch.setitem(sys.modules, "edited", edited)
        exec(source, vars(edited))
        owners = [(module, edited)]
        owners += [(value, vars(edited)[name]) for name, value in vars(module).items() if isinstance(value, type)]
        for original, changed in owners:
            for name, function in vars(original).items():
                if isinstance(function, types.FunctionType) and function.__code__.co_filename == module.__file__:
                    code = vars(changed)[name].__code__.replace(co_filename=module.__file__)
                    monkeypatch.setattr(function, "__code__", code)


def train_model(name, manifest, run_name):
    """Return the run. All runs share one cache."""
    script, *flags = COMMANDS[name].split()
    run = manifest.parent / "editing" / f"{name}-{run_name}"
    flags += "--image-size 32 --labels any_96h any_ever --precision fp32 --workers 0".split()
    run_script(script, "--data", manifest, *flags, "--out", run)
    return run


def compute_python_risks(run, rows):
    """Return the risks of the last of `rows`, which are one patient's scans in order."""
    model = models.load(run)
    images = torch.stack([data.read_image(row["path"], data.stored_side(32)) for row in rows])[:, None]
    x = augment.plain_view(images, 32, model.encoder.equalised)
    if isinstance(model, models.SingleImageModel):
        return model.risks(x)[-1]
    sequences = data.Sequences(["a"] * len(rows), [float(row["hours"]) for row in rows])
    image_rows, index, t = sequences.batch(np.array([len(rows) - 1]))
    return model.risks(x[image_rows], index, t)[0]


@pytest.mark.parametrize("edit, name", CASES)
def test_edit_takes_effect_in_training_prediction_and_python(edit, name, small_manifest, tmp_path, monkeypatch):
    original = train_model(name, small_manifest, "original")
    apply_edit(EDITS[edit], monkeypatch)
    run = train_model(name, small_manifest, edit)
    difference = compute_max_score_difference(run / "test.csv", original / "test.csv")
    assert difference == 0 if (edit, name) in UNUSED_EDITS else difference > 1e-5
    risks = run_prediction(run, small_manifest, tmp_path / "risks.csv", "--split", "test")
    assert compute_max_score_difference(run / "test.csv", risks) < 1e-5
    rows = [row for row in read_rows(small_manifest) if row["split"] == "test"]
    np.testing.assert_allclose(compute_python_risks(run, rows), read_scores(risks)[rows[-1]["scan_id"]], atol=1e-5)


def test_reverting_an_edit_takes_effect(small_manifest):
    original = train_model("cl", small_manifest, "original")
    with pytest.MonkeyPatch.context() as patch:
        apply_edit(EDITS["backbone"], patch)
        train_model("cl", small_manifest, "backbone")
    reverted = train_model("cl", small_manifest, "reverted")
    assert (reverted / "test.csv").read_text() == (original / "test.csv").read_text()


def test_model_of_other_layers_is_rejected_by_its_keys(small_manifest, tmp_path, monkeypatch):
    original = train_model("mip cl", small_manifest, "original")
    apply_edit(EDITS["sequence model"], monkeypatch)
    message = get_prediction_error(original, small_manifest, tmp_path / "risks.csv")
    assert "gru.weight_ih_l0" in message and "transformer.linear1.weight" in message


def test_solver_rejects_a_classifier_that_is_not_linear(small_manifest, tmp_path, monkeypatch):
    apply_edit("-        return self.linear(f)\n+        return self.linear(f**3)\n", monkeypatch)
    flags = ["--data", small_manifest, *"--mode cl --image-size 32 --fold none".split()]
    assert "not linear" in get_error_message("finetune_single", *flags, "--out", tmp_path / "run")
