from collections import Counter

import numpy as np
import pytest
from helpers import write_rows

from cohort import manifest
from utils.cli import InputError
from utils.tables import read_table


def read_scans(tmp_path, rows, **options):
    path = write_rows(tmp_path / "m.csv", rows)
    return manifest.read_task(path, "sip", ["died", "cough"], [], manifest.SplitOptions(**options))


def parse_table(tmp_path, text):
    (tmp_path / "t.csv").write_text(text.replace("|", "\n"))
    return read_table(tmp_path / "t.csv", ["patient_id"])


def resolve_splits(tmp_path, rows, fold, outer_fold=None):
    return read_scans(tmp_path, rows, fold=fold, outer_fold=outer_fold, must_validate=True).split


@pytest.fixture
def rows():
    return [dict(path=i, patient_id=i, split="train", died=int(i < 5), cough=int(i >= 5 and i % 2)) for i in range(50)]


def test_folds_numbered_from_one_are_all_used(rows, tmp_path):
    numbered = [row | {"fold": 1 + i % 5} for i, row in enumerate(rows)]
    for k in range(5):
        assert np.flatnonzero(resolve_splits(tmp_path, numbered, str(k)) == "val").tolist() == list(range(k, 50, 5))


def test_more_than_five_folds_are_rejected(rows, tmp_path):
    with pytest.raises(InputError, match="10 folds"):
        resolve_splits(tmp_path, [row | {"fold": i % 10} for i, row in enumerate(rows)], "0")


def test_drawn_folds_are_stratified_by_a_rare_custom_label(rows, tmp_path):
    rows.append(rows[-1] | dict(path="x", patient_id="x", split="test"))
    for k in range(5):
        assert (resolve_splits(tmp_path, rows, str(k))[:5] == "val").sum() == 1
        assert (resolve_splits(tmp_path, rows, "none", outer_fold=k)[:5] == "test").sum() == 1


def test_lateral_scan_is_in_no_prognosis_task(rows, tmp_path):
    table = write_rows(tmp_path / "m.csv", [row | {"view": "LL" if i == 7 else "AP"} for i, row in enumerate(rows)])
    for task, excluded in (("sip", [7]), ("findings", [])):
        scans = manifest.read_task(table, task, ["died"], [], manifest.SplitOptions())
        assert np.flatnonzero(~scans.in_task).tolist() == excluded


def test_a_manifest_without_a_validation_split_gets_one(rows, tmp_path):
    assert Counter(resolve_splits(tmp_path, rows, None).tolist()) == {"train": 40, "val": 10}


@pytest.mark.parametrize("fold_count", [3, 4])
def test_the_lowest_fold_validates_by_default(rows, tmp_path, fold_count):
    numbered = [row | {"fold": 1 + i % fold_count} for i, row in enumerate(rows)]
    assert np.flatnonzero(resolve_splits(tmp_path, numbered, None) == "val").tolist() == list(range(0, 50, fold_count))


@pytest.mark.parametrize("outer_fold", [None, 2])
def test_folds_are_those_that_the_fold_flag_validates_on(rows, tmp_path, outer_fold):
    rows[-1]["split"], rows[-2]["split"] = "test", "val"
    scans = read_scans(tmp_path, rows, outer_fold=outer_fold)
    assert ((scans.folds == -1) == (scans.split == "test")).all()
    for k in range(5):
        assert ((resolve_splits(tmp_path, rows, str(k), outer_fold) == "val") == (scans.folds == k)).all()


def test_an_unneeded_fold_column_of_ten_folds_is_replaced_by_drawn_folds(rows, tmp_path):
    rows[0]["split"] = "val"
    scans = read_scans(tmp_path, [row | {"fold": i % 10} for i, row in enumerate(rows)])
    assert np.bincount(scans.folds).tolist() == [10] * 5 and np.flatnonzero(scans.split == "val").tolist() == [0]


def test_outer_column_tests_each_scan_once_and_keeps_patients_on_one_side(rows, tmp_path):
    rows = [row | {"site": "cba"[i % 3]} for i, row in enumerate(rows)]
    rows.append(rows[0] | dict(path="transferred", site="a"))
    for k, (site, expected) in enumerate(zip("abc", [["", "test"], ["train"] * 2, ["test", ""]], strict=True)):
        scans = read_scans(tmp_path, rows, fold="none", outer_fold=k, outer_column="site")
        assert (scans.split == "test").tolist() == [row["site"] == site for row in rows]
        assert scans.split[[0, -1]].tolist() == expected
        assert ((scans.folds >= 0) == (scans.split == "train")).all() and set(scans.folds) == {-1, 0, 1, 2, 3, 4}
        validated = read_scans(tmp_path, rows, fold="3", outer_fold=k, outer_column="site").split == "val"
        assert (validated == (scans.folds == 3)).all()


def read_sites(tmp_path, medians, patient_counts, outer_fold):
    """Read a manifest with a log-normal `crp` at each site. A median of NaN leaves the site's values missing."""
    sites = np.repeat(np.arange(len(medians)), patient_counts)
    values = np.array(medians)[sites] * np.random.default_rng(0).lognormal(size=len(sites))
    rows = [
        dict(path=index, patient_id=index, split="train", died=index % 2, site="ABCDEF"[site], crp=values[index])
        for index, site in enumerate(sites)
    ]
    options = manifest.SplitOptions(outer_fold=outer_fold, outer_column="site")
    return manifest.read_task(write_rows(tmp_path / "m.csv", rows), "sip", ["died"], ["crp"], options)


@pytest.mark.parametrize("outer_fold", [0, 3])
@pytest.mark.parametrize(
    "medians, message",
    [
        ([7, 7, 7, 60, 60, 60], "site '[A-F]', 'crp' has a median.*check the units"),
        ([7, 7, 7, 7, 7, 700], "site 'F'.*check the units"),
        ([7, 7, 7, 7, np.nan, 7], "site 'E', 'crp' has no value"),
    ],
)
def test_a_clinical_column_that_differs_between_sites_is_rejected(tmp_path, medians, message, outer_fold):
    with pytest.raises(InputError, match=message):
        read_sites(tmp_path, medians, 50, outer_fold)


@pytest.mark.parametrize("medians, patient_counts", [([7, 5, 9, 12, 7, 6], [80, 40, 12, 30, 5, 2]), ([7, 7], [55, 5])])
def test_sites_that_differ_only_in_their_patients_are_accepted(tmp_path, medians, patient_counts):
    assert read_sites(tmp_path, medians, patient_counts, 0).clinical.shape == (sum(patient_counts), 1)


@pytest.mark.parametrize(
    "sites, message",
    [
        (["a"] * 200, "1 distinct values"),
        (["a", "b", ""] * 60, "line 4: site '' is missing"),
        ([*range(51)] * 2, "51 distinct values"),
        (range(20), "has ids"),
    ],
)
def test_invalid_outer_column_is_rejected(tmp_path, sites, message):
    table = parse_table(tmp_path, "patient_id,site|" + "|".join(f"{i},{site}" for i, site in enumerate(sites)))
    with pytest.raises(InputError, match=message):
        manifest.list_outer_values(table, "site")


@pytest.mark.parametrize(
    "text, time_format",
    [
        ("patient_id,hours|a,0|a,|a,1.5", None),
        ("patient_id,time|a,30|a,NA|a,120", "minutes"),
        ("patient_id,date,time|a,2020-03-14,23:00|a,,|a,2020-03-15,00:30", None),
    ],
)
def test_read_hours(tmp_path, text, time_format):
    np.testing.assert_array_equal(manifest.read_hours(parse_table(tmp_path, text), time_format), [0, np.nan, 1.5])


@pytest.mark.parametrize("column, time_format, message", [("time", None, "without a unit"), ("hours", "days", "omit")])
def test_read_hours_neither_guesses_nor_ignores_the_unit(tmp_path, column, time_format, message):
    with pytest.raises(InputError, match=message):
        manifest.read_hours(parse_table(tmp_path, f"patient_id,{column}|a,0|a,17.5"), time_format)
