import hashlib
import shutil

import mock_runs
import pytest
from helpers import get_error_message, read_rows, write_rows
from mock_runs import select_task_scans, write_predictions
from report_checks import (
    ROWS,
    TEST_ROWS,
    assert_metrics_match,
    find_reference_threshold,
    fit_reference_baseline,
    read_report,
    run_evaluate,
)


@pytest.mark.parametrize("prefix", ["other", "pt"])
def test_thresholds_and_baseline_come_from_the_origin_site(tmp_path, prefix):
    """If the two sites use the same patient and scan ids, the declaration keeps them all for the fits."""
    mock_runs.write_sweep(tmp_path / "sweep", ROWS)
    external_rows = mock_runs.make_cohort(100, seed=5, prefix=prefix)
    (tmp_path / "b").mkdir()
    for site, rows in ((tmp_path, ROWS), (tmp_path / "b", external_rows)):
        for row in rows:
            (site / row["path"]).write_text(site.name)
    scans = select_task_scans(external_rows)
    flags = [
        write_rows(tmp_path / "risks.csv", mock_runs.make_predictions(scans)),
        "--data",
        write_rows(tmp_path / "b/m.csv", external_rows),
    ]
    flags += ["--baseline", "age", "view"]
    assert "--origin" in get_error_message("evaluate", *flags, "--out", "report")

    flags += ["--sensitivity", 0.9, "--origin", "sweep", "m.csv", *["--disjoint-patients"] * (prefix == "pt")]
    train = [row for row in select_task_scans(ROWS) if row["split"] != "test"]
    assert_metrics_match(run_evaluate(*flags)["baseline"], scans, fit_reference_baseline(train, scans))
    threshold = find_reference_threshold(tmp_path.glob("sweep/folds/*/val.csv"))
    assert float(read_rows("report/operating_points.csv")[0]["threshold"]) == threshold

    write_rows(tmp_path / "b/m.csv", [row | dict(age=12 * row["age"]) for row in external_rows])
    assert "check the units" in get_error_message("evaluate", *flags, "--out", "report")


def test_copy_of_the_origin_manifest_is_the_same_site(tmp_path):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    flags = ["run/val.csv", "--data", shutil.copy("m.csv", "copy.csv"), "--origin", "run", "m.csv"]
    assert "validation predictions" in get_error_message("evaluate", *flags, "--sensitivity", 0.9, "--out", "report")


def write_model(directory):
    """Return its model_id."""
    (directory / "model.pt").write_bytes(directory.name.encode())
    return hashlib.sha256(directory.name.encode()).hexdigest()[:16]


def test_origin_must_contain_every_model_id(tmp_path):
    sweep, run = mock_runs.write_sweep(tmp_path / "sweep", ROWS), mock_runs.write_split_run(tmp_path / "run", ROWS)
    best_id, run_id = write_model(sweep / "best"), write_model(run)
    ensemble_id = "+".join(map(write_model, sweep.glob("folds/*")))
    for model_id, origin, expected in [
        (best_id, sweep, "by the trained model"),
        (run_id, run, "by the trained model"),
        (ensemble_id, sweep, "by the mean of 5"),
    ]:
        run_evaluate(write_predictions("a.csv", TEST_ROWS, model_id=model_id, leakage=""), "--origin", origin)
        assert expected in read_report() and model_id not in read_report()
    for model_id, origin in [(best_id, run), (run_id, sweep), (f"{run_id}+{best_id}", run)]:
        write_predictions("a.csv", TEST_ROWS, model_id=model_id, leakage="")
        assert "did not produce a.csv" in get_error_message("evaluate", "a.csv", "--origin", origin, "--out", "report")


def test_without_model_id_the_origin_must_have_the_same_labels_and_scores(tmp_path):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    mock_runs.write_split_run(tmp_path / "unrelated", ROWS, "mip")
    shutil.copy("run/test.csv", "a.csv")
    run_evaluate("a.csv", "--origin", "run")
    assert "no model_id to confirm" in read_report()
    assert "other scores" in get_error_message("evaluate", "a.csv", "--origin", "unrelated", "--out", "report")
    write_predictions("a.csv", TEST_ROWS, icu_24h_score=0.5)
    assert "not predict icu_24h" in get_error_message("evaluate", "a.csv", "--origin", "run", "--out", "report")


@pytest.mark.parametrize(
    "origin_rows, message",
    [
        (ROWS[2:], "lacks 1 scans"),
        ([row | dict(patient_id="x" + row["patient_id"]) for row in ROWS], "patient_id differs"),
        ([row | dict(any_ever=1 - row["any_ever"]) for row in ROWS], "any_ever differs"),
        (ROWS[:-2], "training scans, not"),
        (ROWS + mock_runs.make_cohort(5, prefix="new"), "training scans, not"),
    ],
)
def test_origin_manifest_must_be_the_runs(tmp_path, origin_rows, message):
    train_count = sum(row["split"] == "train" for row in select_task_scans(ROWS))
    summary = mock_runs.SUMMARY | dict(scans=dict(train=train_count), left_out=dict(val=0, test=0))
    mock_runs.write_split_run(tmp_path / "run", ROWS, summary=summary)
    external_rows = mock_runs.make_cohort(30, seed=5, prefix="b")
    flags = [write_predictions("a.csv", external_rows), "--data", write_rows("b.csv", external_rows), "--origin", "run"]
    assert run_evaluate(*flags, "m.csv")["a"]["scans"] == "60"
    assert message in get_error_message("evaluate", *flags, write_rows("other.csv", origin_rows), "--out", "report")


def test_a_column_that_the_new_site_lacks_is_reported_as_the_baselines(tmp_path):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    rows = [row | dict(age="") for row in mock_runs.make_cohort(30, seed=5, prefix="b")]
    flags = [write_predictions("a.csv", rows), "--data", write_rows("b.csv", rows), "--origin", "run", "m.csv"]
    message = get_error_message("evaluate", *flags, "--baseline", "age", "--out", "report")
    assert "the baseline was trained with 'age'" in message
