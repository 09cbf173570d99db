from collections import Counter

import numpy as np
import pytest
from export_tables import EVENTS, SCANS, join_cells, run_prepare
from helpers import get_error_message

from cohort import splits

EXPECTED_COUNTS = {("test", ""): 10, ("val", "0"): 8, **{("train", k): 8 for k in "1234"}}  # of 50 patients


def get_assignments(directory, patients, *flags):
    """Return each patient's split and fold, in a cohort where every tenth patient has an event."""
    scans = SCANS + "|".join(f"{p}-{t}.png,{p},{t}" for p in patients for t in (0, 9.5))
    rows = run_prepare(directory, scans, EVENTS + "|".join(f"{p},icu,20" for p in patients if p % 10 == 0), *flags)
    assignments = {(int(row["patient_id"]), (row["split"], row["fold"])) for row in rows}
    assert len(assignments) == len(patients)
    return dict(assignments)


def test_splits_are_by_patient_stratified_seeded_and_independent_of_row_order(tmp_path_factory):
    first = get_assignments(tmp_path_factory.mktemp("a"), range(500))
    assert first == get_assignments(tmp_path_factory.mktemp("b"), range(500)[::-1])
    assert first != get_assignments(tmp_path_factory.mktemp("c"), range(500), "--seed", 1)
    assert Counter(first[p] for p in range(0, 500, 10)) == EXPECTED_COUNTS


def test_existing_assignments_are_kept_and_new_patients_are_stratified(tmp_path, capsys):
    first = get_assignments(tmp_path, range(500))
    grown = get_assignments(tmp_path, range(1000), "--seed", 1)
    assert first.items() <= grown.items()
    assert Counter(grown[p] for p in range(500, 1000, 10)) == EXPECTED_COUNTS
    assert "500 patients keep the split and fold" in capsys.readouterr().out


def test_incremental_assignment_covers_all_splits_and_folds():
    previous = {}
    for count in range(1, 51):
        patients = list(map(str, range(count)))
        split, fold = splits.assign_stratified(patients, np.arange(count) % 10 == 0, {}, 0, previous)
        previous = {patient: number or "test" for patient, number in zip(patients, fold, strict=True)}
    assert Counter(zip(split, fold, strict=True)) == EXPECTED_COUNTS


def test_non_manifest_output_is_not_replaced(tmp_path):
    (tmp_path / "m.csv").write_text("my,notes\n1,2\n")
    assert "not a manifest" in run_prepare(tmp_path, SCANS + "a,1,0", None, runner=get_error_message)
    assert (tmp_path / "m.csv").read_text() == "my,notes\n1,2\n"


def test_split_column_overrides_previous_manifest(tmp_path):
    get_assignments(tmp_path, range(10))
    given = ["train"] * 8 + ["val", "test"]
    scans = "path,patient_id,time,split|" + "|".join(f"{i},{i},0,{split}" for i, split in enumerate(given))
    rows = run_prepare(tmp_path, scans, EVENTS + "1,icu,50")
    assert join_cells(rows, "split") == given
    assert [row["fold"] == "0" for row in rows] == [split == "val" for split in given]


def test_temporal_split_uses_each_patients_first_scan(tmp_path):
    scans = SCANS + "|".join(f"{p}.png,{p},2020-03-{p + 1:02} 23:00" for p in range(30)) + "|again.png,0,2020-04-02"
    run_prepare(tmp_path, scans, None)
    rows = run_prepare(tmp_path, scans, None, "--test-after", "2020-03-20")
    assert [int(row["patient_id"]) for row in rows if row["split"] == "test"] == list(range(20, 30))


@pytest.mark.parametrize(
    "scans, message",
    [
        (SCANS + "a,1,0", "calendar times"),
        (SCANS + "a,1,2020-03-20", "no patient's first scan"),
        (SCANS + "a,1,2020-03-21", "every patient's first scan"),
        ("path,patient_id,time,split|a,1,2020-03-21,test", "give one of them"),
    ],
)
def test_invalid_temporal_split_is_rejected(tmp_path, scans, message):
    assert message in run_prepare(tmp_path, scans, None, "--test-after", "2020-03-20", runner=get_error_message)


def test_custom_label_columns_are_stratified(tmp_path):
    lines = [f"{p}.png,{p},{p % 2},{'yes' if p < 50 else 'no'},{int(p % 20 == 0)},{p}" for p in range(500)]
    rows = run_prepare(tmp_path, "|".join(["path,patient_id,male,died,smoker,age", *lines]), None)
    assert Counter((row["split"], row["fold"]) for row in rows if row["died"] == "yes") == EXPECTED_COUNTS


def test_fold_column_is_kept(tmp_path):
    rows = run_prepare(
        tmp_path, "path,patient_id,fold|" + "|".join(f"{p}.png,{p},{p % 5 + 1}" for p in range(50)), None
    )
    kept = [row for row in rows if row["split"] != "test"]
    assert len(kept) == 40
    for row in kept:
        fold = int(row["patient_id"]) % 5 + 1
        assert (row["fold"], row["split"]) == (str(fold), "val" if fold == 1 else "train")
