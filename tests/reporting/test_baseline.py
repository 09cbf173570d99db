import shutil
import time

import mock_runs
import pytest
from helpers import get_error_message, read_rows, write_rows
from mock_runs import select_task_scans
from report_checks import (
    BASELINE_FLAGS,
    ROWS,
    TEST_ROWS,
    assert_metrics_match,
    fit_reference_baseline,
    run_evaluate,
)

from reporting import fits
from utils.tables import read_table


@pytest.mark.parametrize("kind, splits", [("run", ["train"]), ("sweep", ["train", "val"]), ("file", ["train", "val"])])
def test_baseline_trains_on_the_models_training_scans(tmp_path, kind, splits):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    mock_runs.write_sweep(tmp_path / "sweep", ROWS)
    shutil.copy("run/test.csv", "file")
    train = [row for row in select_task_scans(ROWS) if row["split"] in splits]
    assert_metrics_match(
        run_evaluate(kind, *BASELINE_FLAGS)["baseline"], TEST_ROWS, fit_reference_baseline(train, TEST_ROWS)
    )
    assert [(row["a"], row["b"]) for row in read_rows("report/comparisons.csv")] == [(kind, "baseline")]


def test_baseline_never_trains_on_an_evaluated_patient(tmp_path):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    train, val = ([row for row in select_task_scans(ROWS) if row["split"] == split] for split in ("train", "val"))
    assert_metrics_match(
        run_evaluate("run/val.csv", *BASELINE_FLAGS)["baseline"], val, fit_reference_baseline(train, val)
    )


def test_baseline_excludes_lateral_scans(tmp_path):
    """Training excludes them, even if a hand-written manifest puts them in the task."""
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    train = [row for row in select_task_scans(ROWS) if row["split"] == "train"]
    laterals = [row | dict(scan_id=row["scan_id"] + "L", path=row["path"] + "L", view="LL") for row in train]
    write_rows(tmp_path / "m.csv", ROWS + laterals)
    assert_metrics_match(
        run_evaluate("run", *BASELINE_FLAGS)["baseline"], TEST_ROWS, fit_reference_baseline(train, TEST_ROWS)
    )


def test_baseline_mirrors_the_model_with_the_most_scans(tmp_path):
    runs = [mock_runs.write_split_run(tmp_path / task, ROWS, task) for task in ("sip", "mip")]
    train, test = ([row for row in ROWS if row["split"] == split] for split in ("train", "test"))
    assert_metrics_match(run_evaluate(*runs, *BASELINE_FLAGS)["baseline"], test, fit_reference_baseline(train, test))


@pytest.mark.parametrize("name", ["any_ever", "patient_id", "icu_24h", "mrn"])
def test_baseline_rejects_outcome_and_id_columns(tmp_path, name):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    assert f"'{name}' is a label, outcome or id" in get_error_message(
        "evaluate", "run", *BASELINE_FLAGS, name, "--out", "report"
    )


def test_baseline_rejects_another_manifest(tmp_path):
    mock_runs.write_split_run(tmp_path / "run", mock_runs.make_cohort(seed=1))
    assert "differs from the predictions' ground truth" in get_error_message(
        "evaluate", "run", *BASELINE_FLAGS, "--out", "report"
    )


def test_earlier_scan_count_is_frontal_and_strictly_earlier(tmp_path):
    scans = [
        ("a", 48, "AP"),
        ("a", 0, "PA"),
        ("a", 0, "AP"),
        ("a", 5, "LL"),
        ("b", 9, ""),
        ("b", 12, "AP"),
        ("b", "", "AP"),
    ]
    rows = [dict(path=i, patient_id=patient, hours=hours, view=view) for i, (patient, hours, view) in enumerate(scans)]
    for dropped, expected in ((None, "2002010"), ("hours", "0000000")):
        file = write_rows(tmp_path / "m.csv", [{key: row[key] for key in row if key != dropped} for row in rows])
        table = fits._add_earlier_scan_counts(read_table(file, []), ["earlier_films"])
        assert table["earlier_films"] == list(expected)


def test_categorical_baseline_reaches_the_sensitivity(tmp_path):
    rows = [
        row | dict(view="AP" if row["any_ever"] or mock_runs.get_patient_number(row) % 3 == 0 else "PA") for row in ROWS
    ]
    mock_runs.write_split_run(tmp_path / "run", rows)
    flags = ["--data", write_rows(tmp_path / "m.csv", rows), "--baseline", "view", "--sensitivity", 0.5]
    point = run_evaluate("run", *flags, file="operating_points.csv")["baseline"]
    assert float(point["sensitivity"]) == 1 and float(point["specificity"]) > 0.5


def test_constant_nested_baseline_has_auc_one_half(tmp_path):
    mock_runs.write_nested_sweep(tmp_path / "nested", ROWS)
    manifest = write_rows(tmp_path / "m.csv", [row | dict(view="AP") for row in ROWS])
    row = run_evaluate("nested", "--data", manifest, "--baseline", "view")["baseline"]
    assert float(row["pooled_auc"]) < 0.45 and float(row["auc"]) == 0.5


def test_earlier_scan_count_is_not_quadratic(tmp_path):
    rows = [dict(path=i, patient_id="a", hours=20_000 - i) for i in range(20_000)]
    manifest = read_table(write_rows(tmp_path / "m.csv", rows), [])
    start = time.process_time()
    counts = fits._add_earlier_scan_counts(manifest, ["earlier_films"])["earlier_films"]
    assert time.process_time() - start < 2 and counts == [str(19_999 - i) for i in range(20_000)]
