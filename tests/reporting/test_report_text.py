import mock_runs
import numpy as np
from helpers import read_rows, write_rows
from report_checks import (
    ROWS,
    TEST_ROWS,
    read_report,
    run_evaluate,
)


def test_report_has_cohort_tables_and_methods_without_identifiers(tmp_path):
    private = dict(name="Ann Lee", ward="Ward Seven", age_recorded="2020-03-14", view_number=87654321)
    rows = [row | private | dict(sex_by=f"nurse {mock_runs.get_patient_number(row)}", order_unknown=1) for row in ROWS]
    summary = mock_runs.SUMMARY | dict(pretrained_on=dict(test=11), left_out=dict(test=3))
    mock_runs.write_split_run(tmp_path / "run", ROWS, summary=summary)
    run_evaluate("run", "--data", write_rows(tmp_path / "m.csv", rows), "--seed", 4)
    text = read_report()
    headings = [line for line in text.splitlines() if line.startswith("## ")]
    assert headings[:2] == ["## Limitations", "## Cohort"] and headings[-1] == "## Methods"
    assert all(section.split("\n")[2].startswith("Table ") for section in text.split("\n### ") if "|---" in section)
    assert "| Patients | 120 | 40 | 40 |" in text
    low, median, high = np.percentile([row["age"] for row in TEST_ROWS if row["hours"] == 0], [25, 50, 75])
    assert f"| {median:g} ({low:g} to {high:g}) |\n" in text and "F | 60 (50%) | 20 (50%) | 20 (50%) |" in text
    for expected in (
        "11 test images were used",
        "3 scans are excluded",
        "may follow its event",
        "seed 4",
    ):
        assert expected in text
    assert "torch 2.11.0" in text and "40 bootstrap resamples of patients" in text
    everything = "".join(file.read_text() for file in (tmp_path / "report").iterdir())
    for identifier in ("pt00", "/private", str(tmp_path), "Ann Lee", "Ward Seven", "2020", "8765", "8.765", "nurse"):
        assert identifier not in everything


def test_methods_give_the_grid_of_a_sweep_without_its_paths(tmp_path):
    run_evaluate(mock_runs.write_sweep(tmp_path / "sweep", ROWS))
    assert "best of 4 settings" in read_report() and "/private" not in read_report()


def test_first_screen_has_one_table_and_no_table_is_empty():
    """No event of intubation is recorded, and icu_24h has no positive."""
    rows = mock_runs.make_predictions(ROWS)
    labels = [dict(icu_24h=0, icu_ever=row["any_ever"] * (i % 4 < 2), intubation_ever="") for i, row in enumerate(rows)]
    for seed, name in enumerate(["a.csv", "b.csv"]):
        rows = mock_runs.make_predictions(ROWS, signal=3 - 2 * seed, seed=seed)
        scores = [{f"{label}_score": row["any_ever_score"] for label in labels[0]} for row in rows]
        write_rows(name, [row | y | score for row, y, score in zip(rows, labels, scores, strict=True)])
    first = run_evaluate("a.csv", "b.csv", "--labels", "any_ever")["a"]
    run_evaluate("a.csv", "b.csv")
    first_screen, _, details = read_report().partition("\n## ")
    assert first_screen.count("|---|") == 1 and "400 scans of 200 patients" in first_screen
    assert (
        "| a | {:.3f} ({:.3f}, {:.3f}) |".format(*(float(first[key]) for key in ("auc", "low", "high"))) in first_screen
    )
    assert "a and b beat chance" in first_screen and "b is WORSE than a for any_ever." in first_screen
    assert "ntubation" not in details and "| 24 hours |" not in details and "| - |" not in details
    pair = read_rows("report/comparisons.csv")[0]
    assert "&emsp;p | \\<0.001 |" in details and "DeLong" not in details and float(pair["p_delong"]) < 0.001


def test_conclusions_on_a_real_export(tmp_path, real_data, capsys):
    rows = []
    for i, row in enumerate(read_rows(real_data / "stony_brook/clinical.csv")):
        ids = dict(scan_id=f"scan{i}", patient_id=row["to_patient_id"], split="train" if i % 3 else "test", sip=1)
        rows.append(ids | dict(any_ever=int(row["last.status"] == "deceased")) | row)
    mock_runs.write_split_run(tmp_path / "image", rows, signal=0)
    columns = ["age.splits", "gender_concept_name", "9279-1_Respiratory rate"]
    run_evaluate("image", "--data", write_rows(tmp_path / "m.csv", rows), "--baseline", *columns, "--by", columns[1])
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) <= 24
    for text in (printed, read_report().partition("\n## ")[0]):
        assert "image is not shown to beat chance" in text and "baseline beats chance" in text
        assert "image is WORSE than the no-image baseline" in text
    assert "FEMALE" in read_report() and "1901" not in read_report() and "A917122" not in read_report()


def test_cohort_flow_accounts_for_every_source_row(tmp_path):
    rows = [row | dict(excluded_source_rows="") for row in ROWS]
    rows[0] |= dict(excluded_source_rows='{"not a chest image": 7}', any_ever="")
    run = mock_runs.write_split_run(tmp_path / "run", ROWS)
    first, *rest, _ = read_rows(run / "test.csv")
    write_rows(run / "test.csv", [first | dict(any_ever=""), *rest])
    run_evaluate(run, "--data", write_rows("m.csv", rows))
    assert """| In the source data | 407 |  |  |
| Excluded: not a chest image | 400 |  | 7 |
| In the manifest | 400 | 200 |  |
| Excluded: not from the emergency department | 333 | 200 | 67 |
| Excluded: training split | 133 | 80 | 200 |
| Excluded: validation split | 66 | 40 | 67 |
| Excluded: no prediction | 65 | 39 | 1 |
| Excluded: censored, or outcome unknown | 64 | 38 | 1 |
| Held out and scored, with a known outcome | 64 | 38 |  |
""" in read_report()


def test_outcomes_are_defined_by_the_recorded_events():
    labels = ["any_24h", "any_96h", "icu_ever", "mortality_ever", "effusion"]
    rows = [row | dict.fromkeys(labels, row["any_ever"]) | dict(intubation_ever="") for row in ROWS]
    scores = {f"{label}_score": 0.5 for label in ("any_24h", "any_96h", "any_ever", "effusion")}
    run_evaluate(write_rows("a.csv", [row | scores for row in rows]), "--data", write_rows("m.csv", rows))
    definition = "Any adverse event (admission to intensive care or death), within 24 or 96 hours after the scan, or at"
    assert f"| any_24h, any_96h, any_ever | {definition}" in read_report()
    assert "'effusion' is a finding of the scan" in read_report()
