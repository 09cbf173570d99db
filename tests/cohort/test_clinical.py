import numpy as np
import pytest

from cohort import clinical
from utils.cli import InputError
from utils.tables import Table


def make_table(cells):
    columns = {"patient_id": [str(i) for i in range(len(cells))], "x": list(map(str, cells))}
    return Table("m.csv", columns, range(2, 2 + len(cells)))


def describe_cells(cells):
    return clinical.describe_columns(make_table(cells), ["x"], np.arange(len(cells)))


def encode_cells(cells, columns=None):
    return clinical.encode_columns(make_table(cells), columns or describe_cells(cells))


def check_ranges(cells, columns):
    clinical.check_training_ranges(make_table(cells), columns, np.arange(len(cells)), len(cells))


@pytest.mark.parametrize(
    "cells, code", [([7.31, 7.4, -1, 7.44], -1), ([61, 48, 999, 90], 999), ([-3, 2, "-99.0", 5], -99), ([0, 1, 99], 99)]
)
def test_a_sentinel_is_rejected(cells, code):
    with pytest.raises(InputError, match=f"line 4: .*--na-values 'x={code}'"):
        describe_cells(cells)


@pytest.mark.parametrize("cells", [[-3.5, -1, 0, 2], [-1, 0, 1, 2], [92, 95, 99], [120, 640, 999]])
def test_a_plausible_value_is_not_a_sentinel(cells):
    assert encode_cells(cells)[:, 0].tolist() == cells


def test_a_sentinel_at_prediction_is_rejected_unless_the_model_was_trained_on_it():
    with pytest.raises(InputError, match="missing-value code"):
        check_ranges([7.3, -1, 7.4], [{"name": "x", "range": [7.1, 7.5]}])
    check_ranges([7.3, -1, 7.4], [{"name": "x", "range": [-1, 7.5]}])


def test_y_n_and_f_are_three_categories_but_stored_models_keep_their_encoding():
    assert describe_cells(["Y", "N", "F"] * 3)[0]["categories"] == ["f", "n", "y"]
    assert encode_cells(["Y", "N", "F"], [{"name": "x", "range": [0, 1]}])[:, 0].tolist() == [1, 0, 0]
    for pair in (["T", "F"], ["M", "F"], ["yes", "N"]):
        assert encode_cells(pair)[:, 0].tolist() == [1, 0]


def test_a_bound_is_read_as_its_number_and_counted(capsys):
    assert encode_cells([61, 48, "> 89", "90+", "<=0.5"])[:, 0].tolist() == [61, 48, 89, 90, 0.5]
    assert "3 values of x are bounds" in capsys.readouterr().out
    assert describe_cells(["<40", "40-60", ">60"] * 3)[0]["categories"] == ["40-60", "<40", ">60"]


def test_a_stray_word_among_measurements_is_rejected():
    with pytest.raises(InputError, match="line 4: x 'haemolysed'"):
        describe_cells([4.1, 3.9, "haemolysed"])


@pytest.mark.parametrize("text", ["___", "not done"])
def test_a_majority_of_text_does_not_make_measurements_categorical(text):
    with pytest.raises(InputError, match=f"x '{text}'.*--na-values"):
        describe_cells([0.01 * index for index in range(1, 41)] + [text] * 60)
    assert describe_cells(["north", "south", "12"] * 3)[0]["categories"] == ["12", "north", "south"]


@pytest.mark.parametrize("outliers", [[2.02], [0], [2.02, 3.5]])
def test_an_outlier_is_no_change_of_unit(outliers):
    columns, values = [{"name": "x", "range": [134, 1790]}], [*np.geomspace(170, 800, 39), *outliers]
    check_ranges(values, columns)
    with pytest.raises(InputError, match="check the units"):
        check_ranges(np.divide(values, 60), columns)


def test_a_range_error_names_its_subject():
    with pytest.raises(InputError, match="the baseline was trained with 'x'.*omit it from the baseline"):
        columns = [{"name": "x", "range": [20, 90]}]
        clinical.check_training_ranges(make_table([""] * 9), columns, np.arange(9), 9, subject="the baseline")


LOG_NORMALS = {  # median, standard deviation of the logarithm, and the factor to another unit
    "D-dimer": (830, 0.93, 1e-3),
    "CRP": (70, 1.0, 0.1),
    "lactate": (1.6, 0.5, 9.01),
    "bilirubin": (0.6, 0.6, 17.1),
    "urea": (18, 0.55, 0.357),
    "weight": (80, 0.22, 2.205),
    "creatinine": (1.0, 0.5, 88.4),
}


@pytest.mark.parametrize("name", LOG_NORMALS)
@pytest.mark.parametrize("reverse", [False, True])
def test_other_units_are_rejected_and_another_hospital_is_accepted(name, reverse):
    (median, sigma, factor), rng = LOG_NORMALS[name], np.random.default_rng(0)
    median, factor = (median * factor, 1 / factor) if reverse else (median, factor)
    columns = describe_cells(rng.lognormal(np.log(median), sigma, 500))
    with pytest.raises(InputError, match="check the units"):
        check_ranges(rng.lognormal(np.log(median * factor), sigma, 100), columns)
    for shift in (-0.7, 0.7):
        check_ranges(rng.lognormal(np.log(median) + shift * sigma, sigma, 100), columns)
