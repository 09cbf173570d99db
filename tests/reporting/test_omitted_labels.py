"""Test sweeps whose folds differ in their labels, since a model omits a label that has one class in training."""

from pathlib import Path

import mock_runs
import pytest
from helpers import read_rows, write_rows
from report_checks import (
    BASELINE_FLAGS,
    ROWS,
    assert_metrics_match,
    find_reference_threshold,
    get_column,
    read_report,
    run_evaluate,
)


def add_icu_label(directory):
    """Append icu_ever, a copy of any_ever, to every predictions file below `directory`."""
    for path in [*directory.rglob("best/test.csv"), *directory.rglob("setting-*/*/val.csv")]:
        rows = read_rows(path)
        write_rows(path, [row | dict(icu_ever=row["any_ever"], icu_ever_score=row["any_ever_score"]) for row in rows])


def omit_any_label(paths):
    for path in paths:
        write_rows(path, [{key: row[key] for key in row if not key.startswith("any_")} for row in read_rows(path)])


def read_label_rows(name, label):
    return [row for row in read_rows(f"report/{name}.csv") if row["label"] == label]


@pytest.mark.parametrize("flags", [[], [*BASELINE_FLAGS, "--mean"], [*BASELINE_FLAGS, "--labels", "any_ever"]])
@pytest.mark.parametrize("write_sweep", [mock_runs.write_nested_sweep, mock_runs.write_site_sweep])
def test_a_label_excludes_the_outer_fold_that_omits_it(tmp_path, write_sweep, flags):
    rows = [row | dict(site="ABCDE"[mock_runs.get_outer_fold(row)], icu_ever=row["any_ever"]) for row in ROWS]
    write_rows("m.csv", rows)
    add_icu_label(write_sweep(tmp_path / "nested", rows))
    omit_any_label([Path("nested/outer-0/best/test.csv"), *tmp_path.glob("nested/outer-0/folds/*/val.csv")])
    run_evaluate("nested", "--sensitivity", 0.9, *flags)

    omitted, *folds = (read_rows(f"nested/outer-{k}/best/test.csv") for k in range(5))
    scans = [row for fold in folds for row in fold]
    metric_rows = read_label_rows("metrics", "any_ever")
    if write_sweep is mock_runs.write_nested_sweep:
        assert_metrics_match(metric_rows[0], scans, get_column(scans, "any_ever_score"), mock_runs.get_outer_fold)
    else:
        assert metric_rows[0]["sites"] == "4"
    assert {(row["scans"], row["unknown"], row["censored"]) for row in metric_rows} == {(str(len(scans)), "0", "0")}
    assert all(row["scans"] == str(len(omitted) + len(scans)) for row in read_label_rows("metrics", "icu_ever"))
    assert all(row["sensitivity"] for row in read_rows("report/operating_points.csv"))
    assert read_rows("report/metrics.csv")[0]["label"] == "any_ever"
    assert f"For nested, any_ever excludes {len(omitted)} scans of outer folds" in read_report()
    assert "--adverse" not in read_report()


def test_a_threshold_comes_from_the_folds_that_have_its_label(tmp_path):
    add_icu_label(mock_runs.write_sweep(tmp_path / "sweep", ROWS))
    first, *others = sorted(tmp_path.glob("sweep/folds/*/val.csv"))
    expected = [find_reference_threshold(others, 0.5), find_reference_threshold([first, *others], 0.5)]
    omit_any_label([first])
    run_evaluate("sweep", "--sensitivity", 0.5)
    assert get_column(read_rows("report/operating_points.csv"), "threshold").tolist() == expected

    for path in others:  # the first fold omits the label because it holds every event
        write_rows(path, [row | dict(any_ever=0) for row in read_rows(path)])
    run_evaluate("sweep", "--sensitivity", 0.5)
    any_point, icu_point = read_rows("report/operating_points.csv")
    assert (any_point["threshold"], float(icu_point["threshold"])) == ("", expected[1])
    assert "no threshold: no validation predictions with an event: any_ever" in read_report()
