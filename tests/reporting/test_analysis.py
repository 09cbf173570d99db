import shutil
from pathlib import Path

import mock_runs
import numpy as np
import pytest
from helpers import get_error_message, read_rows, write_rows
from mock_runs import get_outer_fold, select_task_scans
from report_checks import (
    BASELINE_FLAGS,
    ROWS,
    TEST_ROWS,
    assert_metrics_match,
    assert_operating_point_matches,
    find_reference_threshold,
    fit_reference_baseline,
    get_column,
    read_report,
    run_evaluate,
    write_scores,
)
from scipy import special, stats
from sklearn.metrics import average_precision_score, roc_auc_score

import metrics


@pytest.mark.parametrize("path", ["run", "sweep", "sweep/best", "sweep/best/test.csv", "copy"])
def test_thresholds_come_from_validation(tmp_path, path):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    shutil.copytree(mock_runs.write_sweep(tmp_path / "sweep", ROWS), tmp_path / "copy")
    point = run_evaluate(f"a={path}", "--sensitivity", 0.9, file="operating_points.csv")["a"]
    threshold = find_reference_threshold(tmp_path.glob("run/val.csv" if path == "run" else "sweep/folds/*/val.csv"))
    test = read_rows("run/test.csv" if path == "run" else "sweep/best/test.csv")
    assert float(point["threshold"]) == threshold
    assert_operating_point_matches(point, get_column(test, "any_ever"), get_column(test, "any_ever_score") >= threshold)
    run_evaluate(path)
    assert not (tmp_path / "report/operating_points.csv").exists()


@pytest.mark.parametrize("flags", [["run/val.csv"], ["run/val.csv", "--origin", "run"], ["all-folds"]])
def test_thresholds_never_come_from_evaluated_scans(tmp_path, flags):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    mock_runs.write_run(tmp_path / "all-folds", TEST_ROWS, [])
    assert "validation predictions" in get_error_message("evaluate", *flags, "--sensitivity", 0.9, "--out", "report")


def test_nested_sweep_is_evaluated_within_folds(tmp_path):
    mock_runs.write_nested_sweep(tmp_path / "nested", ROWS)
    measured = run_evaluate("nested", *BASELINE_FLAGS, "--sensitivity", 0.9)
    scans, scores, risks, flagged = [], [], [], []
    for k in range(5):
        test = [row for row in select_task_scans(ROWS) if get_outer_fold(row) == k]
        fold_scores = get_column(read_rows(f"nested/outer-{k}/best/test.csv"), "any_ever_score")
        scans += test
        scores += list(fold_scores)
        risks += list(
            fit_reference_baseline([row for row in select_task_scans(ROWS) if get_outer_fold(row) != k], test)
        )
        flagged += list(fold_scores >= find_reference_threshold(tmp_path.glob(f"nested/outer-{k}/folds/*/val.csv")))
    assert_metrics_match(measured["nested"], scans, np.array(scores), get_outer_fold)
    assert_metrics_match(measured["baseline"], scans, np.array(risks), get_outer_fold)
    [pair] = read_rows("report/comparisons.csv")
    assert float(pair["difference"]) == pytest.approx(
        float(measured["nested"]["auc"]) - float(measured["baseline"]["auc"])
    )
    model_point, baseline_point = read_rows("report/operating_points.csv")
    assert_operating_point_matches(model_point, get_column(scans, "any_ever"), np.array(flagged))
    assert float(baseline_point["sensitivity"]) == pytest.approx(0.9, abs=0.06)
    assert "5 outer folds" in read_report() and "4-fold" in read_report()

    (tmp_path / "nested/outer-3/best/test.csv").unlink()
    assert "not a finished run" in get_error_message("evaluate", "nested", "--out", "report")


def read_nested_rows(directory):
    return [row for path in sorted(Path(directory).glob("outer-*/best/test.csv")) for row in read_rows(path)]


@pytest.mark.parametrize("flags", [["scores.csv", "other.csv"], ["--readers", "scores.csv", "other.csv"]])
def test_a_fixed_score_keeps_its_auc_beside_a_nested_sweep_and_is_compared_within_folds(tmp_path, flags):
    rows = read_nested_rows(mock_runs.write_nested_sweep(tmp_path / "nested", ROWS))
    write_rows("scores.csv", rows)
    write_rows("other.csv", mock_runs.make_predictions(select_task_scans(ROWS), signal=0.5))
    alone = run_evaluate("scores.csv", "other.csv")
    [expected_pair] = read_rows("report/comparisons.csv")
    beside = run_evaluate("nested", *flags)
    pairs = {(row["a"], row["b"]): row for row in read_rows("report/comparisons.csv")}
    assert (beside["scores"], beside["other"]) == (alone["scores"], alone["other"])
    expected_auc = roc_auc_score(get_column(rows, "any_ever"), get_column(rows, "any_ever_score"))
    assert float(beside["scores"]["auc"]) == pytest.approx(expected_auc) != float(beside["nested"]["auc"])
    assert pairs["scores", "other"] == expected_pair and pairs["nested", "scores"]["difference"] == "0"


def test_nested_intervals_are_widened_and_auprc_is_within_folds(tmp_path, monkeypatch):
    nested = run_evaluate(mock_runs.write_nested_sweep(tmp_path / "nested", ROWS))["nested"]
    monkeypatch.setattr(metrics, "compute_cv_se_factor", lambda fold_count: 1)
    uncorrected = run_evaluate("nested")["nested"]
    for value, limit in [("auc", "low"), ("auc", "delong_high"), ("calibration_slope", "calibration_slope_low")]:
        nested_margin, margin = (float(row[limit]) - float(row[value]) for row in (nested, uncorrected))
        assert nested_margin == pytest.approx(1.5 * margin)
    assert float(nested["p_chance"]) > float(uncorrected["p_chance"]) and nested["unweighted_auc"] == nested["auc"]

    folds = [read_rows(f"nested/outer-{k}/best/test.csv") for k in range(5)]
    labels, scores = ([get_column(rows, name) for rows in folds] for name in ("any_ever", "any_ever_score"))
    expected = np.average(list(map(average_precision_score, labels, scores)), weights=list(map(sum, labels)))
    assert float(nested["auprc"]) == pytest.approx(expected)


def test_withheld_ground_truth_is_not_censoring():
    """Older predictions files have no column `leakage`, and blank labels for the training patients."""
    rows = mock_runs.make_predictions(ROWS)
    is_test = [row["split"] == "test" for row in ROWS]
    write_rows("a.csv", [row if keep else row | dict(any_ever="") for row, keep in zip(rows, is_test, strict=True)])
    row = run_evaluate("a.csv", *BASELINE_FLAGS)["a"]
    y, scores = get_column(rows, "any_ever")[is_test], get_column(rows, "any_ever_score")[is_test]
    assert row["censored"] == "0" and float(row["auc"]) == pytest.approx(roc_auc_score(y, scores))


@pytest.mark.parametrize("scans_per_patient", [1, 5])
def test_two_event_patients_of_middling_rank_do_not_beat_chance(scans_per_patient):
    ranks = np.arange(1, 101).repeat(scans_per_patient)
    y = np.isin(ranks, [70, 80]).astype(int)
    write_scores("a.csv", y, ranks / 101, ranks)
    write_scores("reversed.csv", y, 1 - ranks / 101, ranks)
    row = run_evaluate("reversed.csv", "a.csv")["a"]
    exact = stats.mannwhitneyu([70, 80], np.setdiff1d(ranks, [70, 80]), method="exact").pvalue
    assert float(row["p_chance"]) >= 0.9 * exact and float(row["low"]) < 0.5
    assert "reversed and a are not shown to beat chance" in read_report() and "\\*" not in read_report()


def test_stars_and_sentences_are_holm_adjusted_over_labels():
    rng, y = np.random.default_rng(5), np.arange(200) % 2
    for name in "ab":
        columns = {
            f"x{k}{suffix}": values for k in range(19) for suffix, values in (("", y), ("_score", rng.random(200)))
        }
        write_scores(f"{name}.csv", y, rng.random(200) + (name == "b") * y * 0.5, **columns)
    run_evaluate("a.csv", "b.csv")
    metric_rows, comparisons = read_rows("report/metrics.csv"), read_rows("report/comparisons.csv")
    assert any(float(row["low"]) > 0.5 for row in metric_rows if row["label"] != "any_ever")
    assert any(float(row["high"]) < 0 for row in comparisons[1:])
    assert "a is not shown to beat chance" in read_report()
    assert "b beats chance for any_ever." in read_report() and read_report().count("\\*") == 1
    assert float(comparisons[0]["p_holm"]) == pytest.approx(20 * float(comparisons[0]["p_value"]))


@pytest.mark.parametrize("outcome, risk, has_slope", [(1, 0, False), (0, 1, False), (0, 0, True)])
def test_a_risk_of_zero_or_one_does_not_distort_the_calibration_slope(outcome, risk, has_slope):
    rng = np.random.default_rng(0)
    risks = special.expit(rng.normal(-1, 1.2, 200))
    y = (rng.random(200) < risks).astype(int)
    expected = float(run_evaluate(write_scores("a.csv", y, risks))["a"]["calibration_slope"])
    row = run_evaluate(write_scores("a.csv", [*y, outcome], [*risks, risk]))["a"]
    if has_slope:
        assert float(row["calibration_slope"]) == pytest.approx(expected)
    else:
        assert row["calibration_slope"] == row["calibration_intercept"] == "" and "no calibration slope" in row["note"]


def test_yes_no_scores_have_no_calibration_slope():
    y = np.arange(100) % 2
    row = run_evaluate(write_scores("a.csv", y, np.where(np.arange(100) < 80, y, 1 - y)))["a"]
    assert (row["auc"], row["calibration_slope"], row["calibration_slope_low"]) == ("0.8", "", "")


@pytest.mark.parametrize("has_hours", [True, False])
def test_yes_no_outcome_also_has_the_auc_of_first_scans(has_hours):
    """Only the second scans show the event. They are listed first if the manifest has their times."""
    rows = [row | dict(order_unknown=row["any_ever"]) for row in ROWS]
    rng = np.random.default_rng(0)
    predictions = [row | dict(any_ever_score=rng.random() + row["any_ever"] * row["hours"]) for row in rows]
    columns = ["scan_id", "patient_id", "any_ever", "any_ever_score"]
    write_rows("a.csv", [{key: row[key] for key in columns} for row in predictions])
    write_rows("m.csv", rows[::-1] if has_hours else [{key: row[key] for key in row if key != "hours"} for row in rows])
    row = run_evaluate("a.csv", "--data", "m.csv")["a"]
    expected = roc_auc_score(get_column(predictions[::2], "any_ever"), get_column(predictions[::2], "any_ever_score"))
    assert f"first scans only | {expected:.3f} (" in read_report()
    assert float(row["auc"]) > 0.7 > float(row["first_scan_auc"]) == pytest.approx(expected)


@pytest.mark.parametrize("window_label, is_untimed", [(0, False), ("", True)])
def test_events_after_the_last_window_still_count_as_timed(window_label, is_untimed):
    rows = [row | dict(any_96h=window_label if row["any_ever"] else 0) for row in ROWS]
    write_rows("a.csv", mock_runs.make_predictions(rows))
    run_evaluate("a.csv", "--data", write_rows("m.csv", rows))
    assert ("first scans only" in read_report()) == is_untimed
