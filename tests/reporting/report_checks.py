"""Run evaluate.py in the working directory, and compare its output with scikit-learn."""

import mock_runs
import numpy as np
import pytest
from helpers import read_rows, run_script, write_rows
from mock_runs import select_task_scans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, precision_score, recall_score, roc_auc_score, roc_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

ROWS = mock_runs.make_cohort()
TEST_ROWS = [row for row in select_task_scans(ROWS) if row["split"] == "test"]
BASELINE_FLAGS = ["--data", "m.csv", "--baseline", "age", "view"]


def run_evaluate(*flags, file="metrics.csv", replicate_count=40):
    run_script("evaluate", *flags, "--out", "report", "--bootstrap", replicate_count)
    return {row["model"]: row for row in read_rows(f"report/{file}")}


def read_report():
    with open("report/report.md", encoding="utf-8") as file:
        return file.read()


def get_column(rows, name):
    return np.array([float(row[name]) for row in rows])


def fit_reference_baseline(train, test):
    x, x_test = ([[row["age"], row["view"] == "AP", row["view"] == "PA"] for row in rows] for rows in (train, test))
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, get_column(train, "any_ever"))
    return model.predict_proba(x_test)[:, 1]


def assert_metrics_match(row, scans, risks, fold=lambda row: 0):
    y, folds = get_column(scans, "any_ever"), np.array([fold(scan) for scan in scans])
    fold_masks = [folds == k for k in set(folds)]
    aucs = [roc_auc_score(y[mask], risks[mask].round(10)) for mask in fold_masks]
    pairs = [y[mask].sum() * (1 - y[mask]).sum() for mask in fold_masks]
    assert float(row["low"]) < float(row["auc"]) == pytest.approx(np.average(aucs, weights=pairs))
    assert int(row["scans"]) == len(scans)
    assert float(row["pooled_auc"]) == pytest.approx(roc_auc_score(y, risks.round(10)))
    assert float(row["brier"]) == pytest.approx(brier_score_loss(y, risks), abs=1e-7)


def find_reference_threshold(files, sensitivity=0.9):
    rows = [row for file in files for row in read_rows(file)]
    _, sensitivities, thresholds = roc_curve(
        get_column(rows, "any_ever"), get_column(rows, "any_ever_score"), drop_intermediate=False
    )
    return thresholds[sensitivities >= sensitivity][0]


def assert_operating_point_matches(row, y, flagged):
    expected = [recall_score(y, flagged), recall_score(1 - y, ~flagged)]
    expected += [precision_score(y, flagged), precision_score(1 - y, ~flagged)]
    for name, value in zip(["sensitivity", "specificity", "ppv", "npv"], expected, strict=True):
        assert float(row[name]) == pytest.approx(value)
        assert float(row[f"{name}_low"]) < float(row[f"{name}_high"])


def write_scores(path, y, scores, patients=None, label="any_ever", **columns):
    patients = range(len(y)) if patients is None else patients
    columns = {"scan_id": range(len(y)), "patient_id": patients, label: y, f"{label}_score": scores} | columns
    return write_rows(path, [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)])
