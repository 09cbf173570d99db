"""Test the report's file names and CSV columns, which users' scripts read, and the files that it may replace."""

import shutil
from pathlib import Path

import mock_runs
import pytest
from helpers import get_error_message, run_script, write_rows
from PIL import Image
from report_checks import ROWS, run_evaluate

from reporting import figures

METRIC_COLUMNS = (
    "model,label,scans,patients,positives,auc,low,high,delong_low,delong_high,brier,calibration_intercept,"
    "calibration_slope,undefined_resamples,note,auprc,event_patients,brier_low,brier_high,calibration_intercept_low,"
    "calibration_intercept_high,calibration_slope_low,calibration_slope_high,pooled_auc"
)
CSV_HEADERS = {
    "metrics.csv": METRIC_COLUMNS,
    "subgroups.csv": f"column,value,{METRIC_COLUMNS}",
    "comparisons.csv": "a,b,label,scans,difference,low,high,p_bootstrap,z_delong,p_delong,detectable_difference",
    "operating_points.csv": "model,label,threshold,sensitivity,specificity,ppv,npv,sensitivity_low,sensitivity_high,"
    "specificity_low,specificity_high,ppv_low,ppv_high,npv_low,npv_high,note",
}
FIGURE_NAMES = ["forest", "event_counts", "roc", "calibration", "decision_curve", "risk_by_outcome", "training"]


def test_file_names_figure_names_and_csv_columns_are_stable(tmp_path, drawn):
    rows = mock_runs.make_cohort(300)
    run = mock_runs.write_split_run(tmp_path / "run", rows)
    flags = ["--data", write_rows(tmp_path / "m.csv", rows), "--baseline", "age", "--sensitivity", 0.9, "--by", "sex"]
    run_script("evaluate", run, *flags, "--out", tmp_path / "report")
    figure_files = [f"{name}.{suffix}" for name in FIGURE_NAMES for suffix in ("png", "pdf")]
    expected_files = {"report.md", "report.html", "tables.tex", *CSV_HEADERS, *figure_files}
    assert {file.name for file in tmp_path.glob("report/[!.]*")} == expected_files
    for name, header in CSV_HEADERS.items():
        assert (tmp_path / "report" / name).read_text().startswith(header)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.fixture
def run(tmp_path, monkeypatch):
    def write_figures(analysis, metric_rows, labels, directory):
        Image.new("L", (8, 8)).save(directory / "roc.png")
        return {"roc": "ROC curves."}

    monkeypatch.setattr(figures, "write_figures", write_figures)
    (tmp_path / "report").mkdir()
    return mock_runs.write_split_run(tmp_path / "run", ROWS)


@pytest.mark.parametrize("has_earlier_report", [False, True])
def test_users_files_are_not_deleted(run, has_earlier_report):
    if has_earlier_report:
        run_evaluate(run, "--data", "m.csv", "--by", "sex", "--sensitivity", 0.9)
    for name in ("subgroups.csv", "training.png"):
        Path("report", name).write_text("the user's")
    run_evaluate(run)
    files = read_files("report")
    assert files["subgroups.csv"] == files["training.png"] == b"the user's" and "operating_points.csv" not in files


@pytest.mark.parametrize("has_earlier_report", [False, True])
@pytest.mark.parametrize("name", ["metrics.csv", "report.md", "report.html", "tables.tex", "roc.png"])
def test_users_files_and_edits_are_not_overwritten(run, name, has_earlier_report):
    if has_earlier_report:
        run_evaluate(run)
    with open(f"report/{name}", "a") as file:
        file.write("the user's")
    before = read_files("report")
    assert name in get_error_message("evaluate", run, "--out", "report", "--seed", 1)
    assert read_files("report") == before


def test_a_copied_report_is_replaced(run):
    run_script("evaluate", run, "--data", "m.csv", "--by", "sex", "--out", "first")
    shutil.copytree("first", "report", dirs_exist_ok=True)
    run_evaluate(f"renamed={run}")
    assert b"renamed" in read_files("report")["metrics.csv"] and "subgroups.csv" not in read_files("report")


def test_files_without_a_record_are_the_users_even_if_they_look_like_a_report(run):
    run_script("evaluate", run, "--data", "m.csv", "--by", "sex", "--out", "first")
    shutil.copytree("first", "report", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    with open("report/report.md", "a") as file:
        file.write("the user's")
    before = read_files("report")
    assert "report.md" in get_error_message("evaluate", run, "--out", "report")
    assert read_files("report") == before and "subgroups.csv" in before
