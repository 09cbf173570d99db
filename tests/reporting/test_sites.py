"""Test the report of sweeps with --outer-column, which hold out one site at a time."""

import json
import shutil

import mock_runs
import numpy as np
import pytest
from helpers import read_rows, write_rows
from report_checks import ROWS, get_column, read_report, run_evaluate, write_scores
from sklearn.metrics import roc_auc_score


def assign_sites(names):
    return [row | dict(site=names[mock_runs.get_patient_number(row) % len(names)]) for row in ROWS]


@pytest.mark.parametrize("site_count", [2, 7])
def test_each_site_has_its_auc_and_calibration(tmp_path, site_count):
    rows = assign_sites("ABCDEFG"[:site_count])
    mock_runs.write_site_sweep(tmp_path / "sites", rows)
    assert run_evaluate("sites")["sites"]["patients"] == "200"
    site_rows = read_rows("report/subgroups.csv")
    assert [(row["column"], row["value"]) for row in site_rows] == [("site", site) for site in "ABCDEFG"[:site_count]]
    for k, row in enumerate(site_rows):
        test = read_rows(f"sites/outer-{k}/best/test.csv")
        y, risks = get_column(test, "any_ever"), get_column(test, "any_ever_score")
        assert float(row["auc"]) == pytest.approx(roc_auc_score(y, risks))
        assert float(row["observed_expected"]) == pytest.approx(y.sum() / risks.sum())
        assert f"{y.sum() / risks.sum():.3f} (" in read_report()
    assert f"{site_count} outer folds, one for each value of site" in read_report()

    run_evaluate("sites", "--data", write_rows("m.csv", rows), "--by", "site")
    assert read_rows("report/subgroups.csv") == site_rows


def test_one_large_site_does_not_dominate_the_summary_or_a_comparison(tmp_path):
    """The true AUC is 0.85 at a site of 2,000 patients, and 0.60 at four sites of 300. That of `other` is 0.60."""
    sweep, rng = mock_runs.write_site_sweep(tmp_path / "sites", assign_sites("ABCDE")), np.random.default_rng(0)
    y, sites = np.arange(3200) % 3 == 0, np.repeat(range(5), [2000, 300, 300, 300, 300])
    write_scores("all.csv", y.astype(int), np.where(sites, 0.358, 1.466) * y + rng.normal(size=3200))
    write_scores("other.csv", y.astype(int), 0.358 * y + rng.normal(size=3200))
    for site in range(5):
        write_rows(sweep / f"outer-{site}/best/test.csv", np.array(read_rows("all.csv"))[sites == site])
    run_evaluate("sites", "other.csv", "--mean", replicate_count=200)
    row, mean, other, _ = read_rows("report/metrics.csv")
    assert float(other["auc"]) == pytest.approx(roc_auc_score(y, get_column(read_rows("other.csv"), "any_ever_score")))
    assert other["sites"] == "" and "not predictions for a new site" in read_report()
    assert [float(row[name]) for name in ("auc", "low", "high")] == pytest.approx([0.67, 0.50, 0.81], abs=0.03)
    assert (mean["auc"], mean["low"], row["sites"]) == (row["auc"], row["low"], "5")
    pair, _ = read_rows("report/comparisons.csv")
    assert float(pair["low"]) < 0 < float(pair["difference"]) < 0.1 and float(pair["p_holm"]) > 0.05


def test_identifying_site_names_are_replaced(tmp_path):
    run_evaluate(mock_runs.write_site_sweep(tmp_path / "sites", assign_sites(["11790", "11791"])))
    assert [row["value"] for row in read_rows("report/subgroups.csv")] == ["outer-0", "outer-1"]


@pytest.mark.parametrize(
    "names, skipped_name, scored_names",
    [("ABC", "site A", ["B", "C"]), (["11790", "11791"], "outer-0", ["outer-1"])],
)
def test_a_skipped_site_is_named_and_the_others_are_scored(tmp_path, names, skipped_name, scored_names):
    sweep = mock_runs.write_site_sweep(tmp_path / "sites", assign_sites(names))
    shutil.rmtree(sweep / "outer-0")
    (sweep / "summary.json").write_text(json.dumps(dict(skipped_folds={"0": "no events to train on"})))
    assert float(run_evaluate(sweep)["sites"]["auc"]) > 0.7
    assert [row["value"] for row in read_rows("report/subgroups.csv")] == scored_names
    assert f"{skipped_name} is not scored: no events to train on" in read_report()
