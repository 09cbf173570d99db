import mock_runs
import numpy as np
import pytest
from helpers import read_rows, write_rows
from report_checks import ROWS, read_report, run_evaluate, write_scores


def test_event_count_figure_has_the_manifests_counts(tmp_path, drawn):
    rows = [row | dict(any_24h=row["any_ever"] * (row["hours"] > 0), icu_ever="") for row in ROWS]
    run_evaluate(mock_runs.write_split_run(tmp_path / "run", ROWS), "--data", write_rows("m.csv", rows))
    for axes, task in zip(drawn["event_counts"].axes, ["sip", "mip"], strict=True):
        expected = [sum(row[label] for row in rows if row[task]) for label in ("any_24h", "any_ever")]
        assert axes.get_title() == f"{task.upper()}: {sum(row[task] for row in rows)} scans"
        assert [bar.get_height() for bar in axes.patches] == expected
    assert "![event_counts](event_counts.png)\n\nFigure 2. Numbers of scans" in read_report()
    assert read_report().count("\nFigure ") == len(drawn) == 7


def test_solved_classifier_has_no_training_figure(tmp_path, drawn):
    mock_runs.write_split_run(tmp_path / "run", ROWS)
    (tmp_path / "run/log.jsonl").write_text('{"epoch": 0, "loss": null, "val_auc": 0.7}\n')
    run_evaluate("run")
    assert "![roc]" in read_report() and "![training]" not in read_report()


@pytest.mark.parametrize("event_count", [19, 20])
def test_calibration_figure_needs_20_events_and_has_a_band_and_a_histogram(drawn, event_count):
    risks = np.random.default_rng(0).uniform(0.05, 0.3, 150)
    run_evaluate(write_scores("a.csv", (np.arange(150) < event_count).astype(int), risks))
    assert ("calibration" in drawn) == ("pointwise" in read_report()) == (event_count == 20)
    for axes in drawn["calibration"].axes if event_count == 20 else ():
        [band], [histogram] = axes.collections, axes.patches
        assert band.get_paths()[0].contains_point(axes.lines[0].get_xydata()[100])
        heights, edges, baseline = histogram.get_data()
        assert np.corrcoef(heights - baseline, np.histogram(risks, edges)[0])[0, 1] > 0.999


def test_figures_show_each_auc_keep_equal_curves_visible_and_use_one_prevalence(drawn):
    rng = np.random.default_rng(0)
    scores = rng.random(400)
    y = np.where(rng.random(400) < 0.7 * scores, "", (rng.random(400) < scores).astype(int).astype(str))
    files = [
        write_scores(name, y, values, label="icu_96h")
        for name, values in dict(a=scores, b=scores, c=rng.random(400)).items()
    ]
    run_evaluate(*files)
    [axes] = drawn["forest"].axes
    for index, row in enumerate(read_rows("report/metrics.csv")):
        interval, point = axes.lines[2 * index : 2 * index + 2]
        assert [*interval.get_xdata(), *point.get_xdata()] == [float(row[name]) for name in ("low", "high", "auc")]
    a, b, c, treat_all, _ = drawn["decision_curve"].axes[0].lines
    assert (a.get_ydata() == b.get_ydata()).all() and b.is_dashed()
    assert [a.get_ydata()[0], c.get_ydata()[0]] == pytest.approx([treat_all.get_ydata()[0]] * 2)
