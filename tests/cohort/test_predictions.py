import numpy as np
import pytest

from cohort.predictions import read_predictions, write_predictions
from utils.cli import InputError


def test_predictions_format_and_round_trip(tmp_path):
    file, ids = tmp_path / "test.csv", {"scan_id": ["=a", "007"], "patient_id": ["p", "q"]}
    write_predictions(
        file, ids, ["icu_24h", "Custom"], np.array([[0.25, 0.5], [1 / 3, 1]]), {"Custom": np.array([1, np.nan])}
    )
    assert file.read_text().splitlines() == [
        "scan_id,patient_id,icu_24h_score,Custom,Custom_score",
        "'=a,p,0.25,1,0.5",
        "007,q,0.3333333333333333,,1",
    ]
    risks = read_predictions(file)
    assert (risks.scans, risks.patients, risks.labels) == (["=a", "007"], ["p", "q"], ["icu_24h", "Custom"])
    assert risks.read_scores("icu_24h").tolist() == [0.25, 1 / 3] and "icu_24h" not in risks.table
    np.testing.assert_array_equal(risks.table.read_flags("Custom"), [1, np.nan])


def test_provenance_columns_come_last(tmp_path):
    write_predictions(tmp_path / "p.csv", {"scan_id": ["a"]}, ["x"], np.array([[0.5]]), {}, {"model_id": ["007"]})
    assert (tmp_path / "p.csv").read_text() == "scan_id,x_score,model_id\na,0.5,007\n"
    assert read_predictions(tmp_path / "p.csv").table["model_id"] == ["007"]


def test_empty_predictions_file_has_a_header(tmp_path):
    file = tmp_path / "val.csv"
    write_predictions(file, {"scan_id": []}, ["x"], np.empty((0, 1)), {"x": np.empty(0)})
    assert file.read_text() == "scan_id,x,x_score\n"
    assert read_predictions(file).scans == []


@pytest.mark.parametrize("cell", ["1_0", "inf", "1e999", "nan", "", "0x1", "999", "-1"])
def test_a_score_that_is_not_a_plain_number_or_is_a_code_is_rejected_by_line(tmp_path, cell):
    (tmp_path / "p.csv").write_text(f"scan_id,x_score\na,0.5\nb,{cell}\nc,0\n")
    with pytest.raises(InputError, match="line 3: x_score"):
        read_predictions(tmp_path / "p.csv").read_scores("x")


def test_follow_up_times_are_written_in_full_after_the_scores(tmp_path):
    ground_truth = {"icu_observed_hours": np.array([1234.5678901, np.inf, np.nan]), "icu_24h": np.array([0, 0, np.nan])}
    ids, provenance = {"scan_id": list("abc")}, {"leakage": ["", "", "overlap"]}
    write_predictions(tmp_path / "p.csv", ids, ["icu_24h"], np.full((3, 1), 0.5), ground_truth, provenance)
    assert (tmp_path / "p.csv").read_text().splitlines() == [
        "scan_id,icu_24h,icu_24h_score,icu_observed_hours,leakage",
        "a,0,0.5,1234.5678901,",
        "b,0,0.5,inf,",
        "c,,0.5,,overlap",
    ]
    assert read_predictions(tmp_path / "p.csv").labels == ["icu_24h"]
