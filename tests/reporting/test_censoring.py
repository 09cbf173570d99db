"""Test censored and unknown outcomes, from exact times or from windows. All cohorts are synthetic."""

import re
from pathlib import Path

import mock_runs
import numpy as np
import pytest
from helpers import get_error_message, read_rows, run_script, write_rows
from report_checks import get_column, read_report, run_evaluate, write_scores
from scipy import stats
from sklearn.metrics import roc_auc_score

WINDOW_LABELS = [f"icu_{hours}h" for hours in (24, 48, 72, 96)]
DATA_FLAGS = ["--data", "m.csv", "--labels", "icu_96h"]


def write_cohort(event_hours, end_hours, risks, labels=WINDOW_LABELS, **columns):
    """Write m.csv with prepare.py, and a.csv with `risks` as the scores of icu_96h. Return the manifest's rows."""
    scans = [
        dict(path=f"{i}.png", patient_id=f"p{i}", time=0) | {name: values[i] for name, values in columns.items()}
        for i in range(len(risks))
    ]
    events = [
        dict(patient_id=f"p{i}", event="icu" if event <= end else "censored", time=round(min(event, end, 1000), 3))
        for i, (event, end) in enumerate(zip(event_hours, end_hours, strict=True))
    ]
    tables = ["--scans", write_rows("scans.csv", scans), "--events", write_rows("events.csv", events)]
    Path("m.csv").unlink()
    run_script("prepare", *tables, "--adverse", "icu", "--time-format", "hours", "--out", "m.csv")
    rows = read_rows("m.csv")
    predictions = [{key: row[key] for key in ("scan_id", "patient_id", *labels)} for row in rows]
    write_rows("a.csv", [row | dict(icu_96h_score=risk) for row, risk in zip(predictions, risks, strict=True)])
    return rows


def simulate_events(count, seed=0):
    """Return a generator, a covariate, event hours, and each patient's true risk within 96 hours."""
    rng = np.random.default_rng(seed)
    severity = rng.normal(size=count)
    return rng, severity, rng.exponential(250 * np.exp(-severity)), -np.expm1(-96 / 250 * np.exp(severity))


@pytest.mark.parametrize("labels, flags", [(["icu_96h"], DATA_FLAGS), (WINDOW_LABELS, [])])
def test_true_risks_are_calibrated_under_censoring(labels, flags):
    rng, _, event_hours, risks = simulate_events(4000)
    end_hours = rng.uniform(0, 130, 4000)
    write_cohort(event_hours, end_hours, risks, labels)
    row = run_evaluate("a.csv", *flags)["a"]
    times = stats.CensoredData.right_censored(np.minimum(event_hours, end_hours), end_hours < event_hours)
    expected_ratio = stats.ecdf(times).cdf.evaluate(96) / risks.mean()
    assert float(row["observed_expected"]) == pytest.approx(expected_ratio, abs=0.03)
    true_values = dict(
        observed_expected=1, calibration_intercept=0, calibration_slope=1, brier=np.mean(risks - risks**2)
    )
    for name, value in true_values.items():
        assert float(row[f"{name}_low"]) < value < float(row[f"{name}_high"])
    assert ("middle of that window" in read_report()) == (not flags)


def test_a_strong_score_has_an_auc_although_its_highest_range_has_no_negative():
    rng, severity, _, risks = simulate_events(300)
    event_hours, end_hours = 1 + rng.exponential(100 * np.exp(-3 * severity)), rng.exponential(110, 300)
    write_cohort(event_hours, end_hours, risks)
    hours, known = np.minimum(event_hours, end_hours), np.minimum(event_hours, 96) <= end_hours
    follow_up = stats.ecdf(stats.CensoredData.right_censored(hours, event_hours <= end_hours)).sf
    weights = 1 / follow_up.evaluate(hours[known].clip(max=96))
    expected = roc_auc_score(event_hours[known] <= 96, risks[known], sample_weight=weights)
    assert float(run_evaluate("a.csv", *DATA_FLAGS)["a"]["auc"]) == pytest.approx(expected, abs=0.02)


def test_weights_remove_the_bias_of_censoring_that_depends_on_the_score():
    rng = np.random.default_rng(0)
    scores, event_hours = rng.random(2000), rng.exponential(300, 2000)
    is_censored = rng.random(2000) < np.where(scores < 0.5, 0.1, 0.75)
    rows = write_cohort(event_hours, np.where(is_censored, 48, np.inf), scores)
    is_known = np.array([row["icu_96h"] != "" for row in rows])
    assert roc_auc_score((event_hours <= 96)[is_known], scores[is_known]) > 0.57
    row = run_evaluate("a.csv", *DATA_FLAGS)["a"]
    assert float(row["auc"]) == pytest.approx(roc_auc_score(event_hours <= 96, scores), abs=0.025)
    assert "a is not shown to beat chance" in read_report()
    assert f"| Censored scans | {np.sum(~is_known)} |" in read_report() and row["censored"] == str(np.sum(~is_known))


@pytest.mark.parametrize("censored_fraction", [0.5, 0.99])
def test_auc_is_blank_where_nearly_nobody_is_followed_to_the_end_of_the_window(censored_fraction):
    rng = np.random.default_rng(0)
    scores = rng.random(600)
    write_cohort(rng.exponential(300, 600), np.where(scores < censored_fraction, 48, np.inf), scores)
    row = run_evaluate("a.csv", *DATA_FLAGS)["a"]
    assert row["auc"] == row["brier"] == "" and "censored" in row["note"] and row["note"] in read_report()


@pytest.mark.parametrize("label", ["mortality_ever", "died"])
def test_unknown_outcomes_are_counted_and_not_weighted(label):
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    scores = y + rng.normal(size=200)
    is_known = rng.random(200) < np.where(scores > 0.5, 0.2, 0.7)
    row = run_evaluate(write_scores("a.csv", np.where(is_known, y.astype(str), ""), scores, label=label))["a"]
    assert float(row["auc"]) == pytest.approx(roc_auc_score(y[is_known], scores[is_known]))
    assert (row["censored"], row["unknown"]) == ("0", str(np.sum(~is_known)))
    assert f"| Scans with an unknown outcome | {np.sum(~is_known)} |" in read_report()


def test_mean_has_an_interval_where_labels_are_known_for_different_patients():
    """Both labels are nearly the same, so unpaired resamples would give an interval that is 30% too narrow."""
    rng, y = np.random.default_rng(0), np.arange(400) % 2
    scores = y + rng.normal(size=400)
    write_scores("a.csv", y, scores, other=["", *y[1:]], other_score=scores)
    run_evaluate("a.csv", "--mean", replicate_count=200)
    first, _, mean = read_rows("report/metrics.csv")
    for limit in ("low", "high"):
        assert float(mean[limit]) == pytest.approx(float(first[limit]), abs=0.003)


def test_baseline_and_thresholds_are_weighted_for_censoring(tmp_path):
    """Early events are observed more often than late ones, and here the model scores them higher."""
    rng, severity, event_hours, risks = simulate_events(4000)
    splits, scores = np.resize(["train", "val", "test"], 4000), np.exp(-event_hours / 96)
    rows = write_cohort(event_hours, rng.exponential(70, 4000), risks, severity=severity, split=splits)
    predictions = [row | dict(icu_96h_score=score) for row, score in zip(read_rows("a.csv"), scores, strict=True)]
    run = mock_runs.write_run(tmp_path / "run", [], [])
    for split in ("val", "test"):
        write_rows(
            run / f"{split}.csv", [new for new, row in zip(predictions, rows, strict=True) if row["split"] == split]
        )
    baseline = run_evaluate(run, *DATA_FLAGS, "--baseline", "severity", "--sensitivity", 0.7)["baseline"]
    assert float(baseline["observed_expected"]) == pytest.approx(1, abs=0.1)
    thresholds = get_column(read_rows("report/operating_points.csv"), "threshold")
    assert np.mean(scores[(event_hours <= 96) & (splits == "val")] >= thresholds[0]) == pytest.approx(0.7, abs=0.05)


def test_scans_with_an_event_but_a_blank_any_are_counted():
    rows = [row | dict(icu_ever=row["any_ever"]) for row in mock_runs.make_cohort()]
    rows = [row | dict(any_ever="") if index < 100 else row for index, row in enumerate(rows)]
    write_rows("a.csv", [row | dict(icu_ever_score=row["age"]) for row in rows])
    run_evaluate("a.csv", "--data", write_rows("m.csv", rows))
    assert f"For {sum(row['icu_ever'] for row in rows[:100])} scans with a known event" in read_report()
    assert "--adverse" in read_report()


@pytest.mark.parametrize("flag", ["--by", "--baseline"])
@pytest.mark.parametrize("column", ["icu_observed_hours", "ICUObservedHours"])
def test_outcome_times_cannot_enter_the_report(flag, column):
    write_cohort(np.resize([12, 500], 40), np.full(40, 200), np.linspace(0, 1, 40))
    assert column in get_error_message("evaluate", "a.csv", *DATA_FLAGS, flag, column, "--out", "report")


def write_timed_predictions(path, rows, labels, scores):
    """Write predictions as the training scripts do, with the manifest's follow-up times."""
    columns = ["scan_id", "patient_id", *labels, "icu_observed_hours"]
    scored = [dict.fromkeys([f"{label}_score" for label in labels], score) for score in scores]
    return write_rows(path, [{key: row[key] for key in columns} | new for row, new in zip(rows, scored, strict=True)])


@pytest.mark.parametrize("labels", [["icu_96h"], ["icu_24h", "icu_ever"], WINDOW_LABELS])
def test_results_are_the_same_with_and_without_the_manifest(tmp_path, labels):
    rng, _, event_hours, risks = simulate_events(300)
    end_hours = np.where(rng.random(300) < 0.5, np.inf, rng.uniform(0, 130, 300) * (0.5 + risks))
    rows, run = write_cohort(event_hours, end_hours, risks), mock_runs.write_run(tmp_path / "run", [], [])
    write_timed_predictions(run / "test.csv", rows[:200], labels, risks[:200])
    write_timed_predictions(run / "val.csv", rows[200:], labels, risks[200:])
    results = []
    for flags in ([], ["--data", "m.csv"]):
        run_evaluate(run, "--sensitivity", 0.7, *flags)
        results.append([read_rows(f"report/{name}.csv") for name in ("metrics", "operating_points")])
        assert "middle of" not in read_report() and "no follow-up times" not in read_report()
    assert results[0] == results[1] and int(results[0][0][0]["censored"]) > 10


def test_a_null_score_does_not_beat_chance_without_the_manifest():
    rng = np.random.default_rng(0)
    scores, event_hours = rng.random(2000), rng.exponential(300, 2000)
    rows = write_cohort(event_hours, np.where(rng.random(2000) < 0.85 - 0.8 * scores, 2, np.inf), scores)
    row = run_evaluate(write_timed_predictions("b.csv", rows, ["icu_96h"], scores))["b"]
    known = [index for index, scan in enumerate(rows) if scan["icu_96h"]]
    times = stats.CensoredData.right_censored(event_hours[known], np.zeros(len(known), bool))
    assert float(row["observed_expected"]) * scores.mean() == pytest.approx(
        stats.ecdf(times).cdf.evaluate(96), abs=0.02
    )
    assert float(row["auc"]) == pytest.approx(0.5, abs=0.03) and "b is not shown to beat chance" in read_report()


@pytest.mark.parametrize("label", ["icu_96h", "icu_ever"])
def test_blank_labels_without_times_are_a_limitation(label):
    y, scores = np.resize(["1", "0", "0", ""], 40), np.linspace(0, 1, 40)
    run_evaluate(write_scores("a.csv", y, scores, label=label), write_scores("b.csv", y[:3], scores[:3], label=label))
    assert "For a, some labels are blank and have no follow-up times" in read_report().partition("## Cohort")[0]


@pytest.mark.parametrize("censored_fraction", [0, 0.2])
def test_weights_that_represent_under_95_percent_are_a_limitation(censored_fraction):
    rng = np.random.default_rng(0)
    scores, event_hours = rng.random(600), rng.exponential(300, 600)
    end_hours = np.where(scores < censored_fraction, rng.uniform(0, 48, 600), rng.exponential(600, 600))
    write_cohort(event_hours, end_hours, scores)
    assert run_evaluate("a.csv", *DATA_FLAGS)["a"]["auc"]
    percentages = re.findall(r"represent only part of the cohort \((\d+)% for icu_96h", read_report())
    assert list(map(int, percentages)) == pytest.approx([86] if censored_fraction else [], abs=6)


@pytest.mark.parametrize("censored_fraction", [0.1, 0.99])
def test_the_last_column_is_the_plain_auc_even_where_weighting_fails(censored_fraction):
    rng = np.random.default_rng(0)
    scores = rng.random(600)
    rows = write_cohort(rng.exponential(300, 600), np.where(scores < censored_fraction, 48, np.inf), scores)
    known = np.array([row["icu_96h"] != "" for row in rows])
    *_, (name, value) = run_evaluate("a.csv", *DATA_FLAGS)["a"].items()
    expected = roc_auc_score(get_column(np.array(rows)[known], "icu_96h"), scores[known])
    assert name == "unweighted_auc" and float(value) == pytest.approx(expected)


def test_another_models_label_does_not_drop_censored_scans():
    """The manifest knows mortality_ever for the scans that icu_96h censors, and b.csv scores only ten scans."""
    rng, _, event_hours, risks = simulate_events(200)
    rows = write_cohort(event_hours, rng.uniform(0, 130, 200), risks, ["icu_96h"])
    rows = [row | dict(mortality_ever=index % 2) for index, row in enumerate(rows)]
    write_rows("m.csv", rows)
    write_rows(
        "b.csv",
        [
            dict(scan_id=row["scan_id"], mortality_ever=row["mortality_ever"], mortality_ever_score=0.5)
            for row in rows[:10]
        ],
    )
    assert run_evaluate("a.csv", "b.csv", "--data", "m.csv")["a"] == run_evaluate("a.csv", "--data", "m.csv")["a"]
