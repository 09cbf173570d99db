"""Fits under censoring, against the true risk of a simulated cohort."""

import math
import types

import numpy as np
import pytest
import torch
from helpers import read_rows, read_summary, run_script, write_rows
from PIL import Image

import models
from training import regression

TRUE_RISK = 0.38
LABELS = ["icu_24h", "icu_48h", "icu_72h", "icu_96h"]


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    """Return two manifests of 2,500 patients with uninformative images, censored after a mean of 90 hours."""
    directory, rng, manifests = tmp_path_factory.mktemp("censoring"), np.random.default_rng(0), []
    for site in "ab":
        scans, events = [], []
        for i in range(20):
            Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(directory / f"{site}{i}.png")
        for i in range(2500):
            is_test, patient = i < 10, f"{site}{i}"
            path = f"{site}{i if is_test else 10 + i % 10}.png"
            scans.append(dict(scan_id=patient, path=path, patient_id=patient, time=0, split=["train", "test"][is_test]))
            event, censoring = rng.exponential(-96 / math.log(1 - TRUE_RISK)), rng.exponential(90)
            name = "icu" if event < censoring else "censored"
            events.append(dict(patient_id=patient, event=name, time=min(event, censoring)))
        tables = [
            write_rows(directory / f"{name}.csv", rows) for name, rows in dict(scans=scans, events=events).items()
        ]
        manifests.append(directory / f"{site}.csv")
        run_script(
            "prepare", "--scans", tables[0], "--events", tables[1], "--time-format", "hours", "--out", manifests[-1]
        )
    return manifests


def train_model(manifest, name, *flags):
    """Return the run, and its mean 96-hour risk on the test split."""
    run = manifest.with_name(name)
    run_script("finetune_single", "--data", manifest, "--fold", "none", "--workers", 0, *flags, "--out", run)
    return run, np.mean([float(row["icu_96h_score"]) for row in read_rows(run / "test.csv")])


FLAGS = ["--mode", "cl", "--image-size", 32, "--labels", *LABELS]


@pytest.mark.parametrize("flags", ["--head linear", "--head hazard", "--initialization zero --lr 1e-3 --epochs 3"])
def test_training_and_calibration_give_the_true_risk(flags, cohorts, tiny_densenet):
    run, risk = train_model(cohorts[0], flags.split()[1], *FLAGS, *flags.split())
    assert risk == pytest.approx(TRUE_RISK, abs=0.04) and read_summary(run)["censoring_weights"]
    _, calibrated_risk = train_model(cohorts[1], f"{run.name}-calibrated", "--init", run, "--mode", "calibrate")
    assert calibrated_risk == pytest.approx(TRUE_RISK, abs=0.04)


def test_manifest_without_times_gives_the_true_risk(cohorts, tiny_densenet):
    rows = [{name: value for name, value in row.items() if "observed" not in name} for row in read_rows(cohorts[0])]
    _, risk = train_model(write_rows(cohorts[0].with_name("windows.csv"), rows), "windows", *FLAGS)
    assert risk == pytest.approx(TRUE_RISK, abs=0.04)


def test_paper_recipe_has_no_weights(cohorts, tiny_densenet):
    run, risk = train_model(cohorts[0], "paper", *FLAGS, "--recipe", "paper", "--initialization", "regression")
    assert risk > TRUE_RISK + 0.08 and not read_summary(run)["censoring_weights"]


def test_hazard_regression_converges_for_events_and_for_any():
    """Given the events' solution, the gradient of the head's own loss vanishes for each label."""
    torch.manual_seed(0)
    features, hours = torch.randn(600, 40), torch.tensor([24, 48, 96])
    event_times = 200 * torch.empty(600, 2).exponential_() / (features[:, :2]).exp()
    event_times = torch.cat([event_times, event_times.amin(1, keepdim=True)], 1)
    y = (event_times[..., None] <= hours).flatten(1).float()
    labels = [f"{event}_{window}h" for event in ("icu", "mortality", "any") for window in hours.tolist()]
    model = models.SingleImageModel(types.SimpleNamespace(width=1), labels, "hazard")
    x = torch.cat([features, torch.ones(600, 1)], 1)
    problem = regression.Problem(model, x, torch.tensor([0.01]), torch.full_like(y, -2), y, torch.ones_like(y).double())
    is_held_out = torch.arange(600) % 3 == torch.arange(3)[:, None]
    solution, penalty = regression.solve_problem(problem, torch.ones(600, dtype=torch.bool), is_held_out)

    weight = solution[:-1].requires_grad_()
    for labels in (slice(0, 6), slice(6, 9)):
        loss = model.head.compute_losses(features @ weight + solution[-1] - 2, y)[:, labels].sum()
        [gradient] = torch.autograd.grad(loss + (penalty * weight**2).sum() / 2, weight)
        assert (gradient / (penalty + 100).sqrt())[:, labels].abs().max() < 2e-3
    assert weight[0, :3].min() > 0.2 and weight[1, 3:6].min() > 0.2
