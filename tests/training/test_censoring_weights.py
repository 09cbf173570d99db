"""Fits under censoring, against the true risk of a simulated cohort."""

import itertools
import math
import types

import numpy as np
import pytest
import torch
from helpers import read_rows, read_summary, run_script, write_rows
from PIL import Image
from scipy import stats

import models
from training import regression

TRUE_RISK = 0.38
LABELS = ["icu_24h", "icu_48h", "icu_72h", "icu_96h"]


def write_cohort(directory, site, patient_count, test_count, mean_follow_up_hours, rng):
    """Return a manifest with independent censoring. Its images are uninformative, and those of a split are equal."""
    scans, events = [], []
    for split in ("train", "test"):
        Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(directory / f"{site}-{split}.png")
    for i in range(patient_count):
        split, patient = "test" if i < test_count else "train", f"{site}{i}"
        scans.append(dict(scan_id=patient, path=f"{site}-{split}.png", patient_id=patient, time=0, split=split))
        event, censoring = rng.exponential(-96 / math.log(1 - TRUE_RISK)), rng.exponential(mean_follow_up_hours)
        name = "icu" if event < censoring else "censored"
        events.append(dict(patient_id=patient, event=name, time=min(event, censoring)))
    tables = [
        "--scans",
        write_rows(directory / "scans.csv", scans),
        "--events",
        write_rows(directory / "e.csv", events),
    ]
    run_script("prepare", *tables, "--time-format", "hours", "--out", directory / f"{site}.csv")
    return directory / f"{site}.csv"


@pytest.fixture(scope="module")
def cohorts(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("censoring"), np.random.default_rng(0)
    return [write_cohort(directory, site, 2500, 10, 90, rng) for site in "ab"]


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


def compute_kaplan_meier_risk(rows, window):
    hours, is_event = np.array([(float(row["icu_observed_hours"]), row["icu_ever"] == "1") for row in rows]).T
    sample = stats.CensoredData(uncensored=hours[is_event == 1], right=hours[is_event == 0])
    return stats.ecdf(sample).cdf.evaluate(window)


@pytest.mark.parametrize("seed", range(8))
def test_mean_risk_is_kaplan_meiers_and_the_report_needs_no_manifest(seed, tiny_densenet, tmp_path):
    """The seed chooses the labels and the rate of censoring. Eight seeds cover each head, mode and script twice."""
    rng = np.random.default_rng(seed)
    labels = sorted(rng.choice(LABELS, 1 + seed % 3, replace=False))
    table = write_cohort(tmp_path, "a", 500, 100, rng.choice([60, 120, 400]), rng)
    script = ["finetune_single", "train_mip"][seed // 4]
    mode = ["--mode cl", "--mode ft --epochs 1 --batch-size 100 --lr 1e-12"][seed // 2 % 2].split()
    flags = ["--fold", "none", "--workers", 0, "--precision", "fp32"]
    run = tmp_path / "run"
    other_flags = ["--image-size", 32, "--head", ["linear", "hazard"][seed % 2], "--labels", *labels]
    run_script(script, "--data", table, *mode, *flags, *other_flags, "--out", run)
    runs = {run: table}
    if "cl" in mode:
        other_table = write_cohort(tmp_path, "b", 500, 10, 60, rng)
        run_script(script, "--data", other_table, "--init", run, "--mode", "calibrate", *flags, "--out", tmp_path / "b")
        runs[tmp_path / "b"] = other_table
    for (directory, manifest), label in itertools.product(runs.items(), labels):
        train_rows = [row for row in read_rows(manifest) if row["split"] != "test"]
        risk = np.mean([float(row[f"{label}_score"]) for row in read_rows(directory / "test.csv")])
        assert risk == pytest.approx(compute_kaplan_meier_risk(train_rows, int(label[4:6])), abs=0.015)

    results = []
    for data_flags in ([], ["--data", table]):
        run_script(
            "evaluate", run, *data_flags, "--bootstrap", 50, "--out", report := tmp_path / f"report-{len(results)}"
        )
        results.append({file.name: file.read_text() for file in report.glob("*.csv")})
    assert "metrics.csv" in results[0] and results[0].items() <= results[1].items()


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
