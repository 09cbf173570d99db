import mock_runs
import numpy as np
import pytest
from helpers import get_error_message, read_rows, write_rows
from report_checks import TEST_ROWS, get_column, read_report, run_evaluate
from scipy import stats
from sklearn.metrics import cohen_kappa_score, roc_auc_score

Y = get_column(TEST_ROWS, "any_ever")
RATINGS = (2.5 + 1.5 * Y + np.random.default_rng(0).normal(size=(2, len(Y)))).round().clip(1, 5)


@pytest.fixture(autouse=True)
def model_predictions(working_directory):
    """Write two labels, of which icu_ever is the opposite of any_ever."""
    rows = mock_runs.make_predictions(TEST_ROWS)
    write_rows("model.csv", [row | dict(icu_ever=1 - row["any_ever"], icu_ever_score=0.5) for row in rows])


def make_long_rows(ratings=RATINGS):
    return [
        dict(scan_id=row["scan_id"], reader=reader, score=score)
        for reader, scores in zip("AB", ratings, strict=True)
        for row, score in zip(TEST_ROWS, scores, strict=True)
    ]


def test_one_score_in_a_long_table_applies_to_every_label():
    run_evaluate("model.csv", "--readers", write_rows("long.csv", make_long_rows()[::-1]))
    aucs = {(row["model"], row["label"]): float(row["auc"]) for row in read_rows("report/metrics.csv")}
    for reader, scores in {"A": RATINGS[0], "B": RATINGS[1], "B + A": stats.rankdata(RATINGS, axis=1).mean(0)}.items():
        assert aucs[reader, "any_ever"] == pytest.approx(roc_auc_score(Y, scores))
        assert aucs[reader, "icu_ever"] == pytest.approx(roc_auc_score(1 - Y, scores))

    [row] = read_rows("report/agreement.csv")
    assert (row["label"], row["scans"], row["readers"]) == ("all", str(len(Y)), "2")
    kappa = cohen_kappa_score(*RATINGS, weights="quadratic", labels=range(1, 6))
    assert float(row["icc_low"]) < float(row["icc"]) == pytest.approx(kappa, abs=0.005)
    assert f"| {float(row['icc']):.3f} (" in read_report()


def test_a_file_for_each_reader_equals_the_long_table():
    rows = make_long_rows()
    expected = run_evaluate("model.csv", "--readers", write_rows("long.csv", rows))
    for reader in "AB":
        write_rows(
            f"{reader}.csv", [{"Scan ID": r["scan_id"], "Score": r["score"]} for r in rows if r["reader"] == reader]
        )
    assert run_evaluate("model.csv", "--readers", "A.csv", "B.csv") == expected


def test_rank_icc_does_not_depend_on_the_readers_scales():
    run_evaluate("model.csv", "--readers", write_rows("long.csv", make_long_rows(RATINGS * [[1], [20]])))
    [row] = read_rows("report/agreement.csv")
    assert float(row["rank_icc"]) == pytest.approx(stats.spearmanr(*RATINGS).statistic, abs=0.005)


def test_scans_that_a_reader_skipped_are_excluded_for_all():
    first, *rest = make_long_rows()
    metric_rows = run_evaluate("model.csv", "--readers", write_rows("long.csv", [first | dict(score=""), *rest]))
    assert {row["scans"] for row in metric_rows.values()} == {str(len(Y) - 1)}
    assert "For model, 1 scan is excluded: not scored by every model and reader" in read_report()


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(scan_id=TEST_ROWS[0]["scan_id"]), "line 3: scan_id"),
        (dict(reader=""), "line 3: reader"),
        (dict(score="high"), "line 3: score 'high'"),
        (dict(reader="C"), "C has 1"),
        (dict(score=999), "line 3: score '999' looks like a missing-value code"),
        (dict(score=-9), "line 3: score '-9' looks like a missing-value code"),
        (dict(reader="model"), "named 'model'"),
    ],
)
def test_invalid_reader_rows_are_rejected(change, message):
    rows = make_long_rows()
    rows[1] |= change
    assert message in get_error_message(
        "evaluate", "model.csv", "--readers", write_rows("long.csv", rows), "--out", "x"
    )


@pytest.mark.parametrize("spelling", ["Dr\xa0Lee", "dr  lee", "Dr\u200b Lee", "DrLee"])
def test_case_and_spacing_do_not_make_another_reader(spelling):
    rows = [row | dict(reader=row["reader"].replace("A", "Dr Lee")) for row in make_long_rows()]
    expected = run_evaluate("model.csv", "--readers", write_rows("long.csv", rows))
    rows[5] |= dict(reader=spelling)
    assert run_evaluate("model.csv", "--readers", write_rows("long.csv", rows)) == expected


@pytest.mark.parametrize(
    "id_column, arguments",
    [
        ("scan_id", ["wide.csv:A,B,scan_id=file"]),
        ("scan_id", ["A=wide.csv:scan_id=file,a", "B=wide.csv:scan_id=file,score=b"]),
        ("path", ["wide.csv:A,B,scan_id=file", "--data", "m.csv"]),
    ],
)
def test_a_table_with_a_column_for_each_reader_equals_the_long_table(id_column, arguments):
    expected = run_evaluate("model.csv", "--readers", write_rows("long.csv", make_long_rows()))
    rows = [dict(file=row[id_column], A=a, B=b, notes="x") for row, a, b in zip(TEST_ROWS, *RATINGS, strict=True)]
    write_rows("wide.csv", rows)
    assert run_evaluate("model.csv", "--readers", *arguments) == expected


def test_named_columns_of_another_model_are_not_averaged_with_the_readers():
    rows = [dict(fname=row["scan_id"], grade=-a) for row, a in zip(TEST_ROWS, RATINGS[0], strict=True)]
    write_rows("other.csv", [*rows, dict(fname="unlabelled", grade=0)])
    readers = write_rows("long.csv", make_long_rows())
    run_evaluate("net=other.csv:grade,scan_id=fname", "model.csv", "--readers", readers, "--labels", "icu_ever")
    aucs = {row["model"]: float(row["auc"]) for row in read_rows("report/metrics.csv")}
    assert list(aucs) == ["net", "model", "A", "B", "A + B"] and aucs["net"] == pytest.approx(1 - aucs["A"])
    assert "no column grades" in get_error_message(
        "evaluate", "model.csv", "other.csv:grades,scan_id=fname", "--out", "x"
    )


def test_a_blank_in_one_named_column_skips_only_that_scan():
    rows = [dict(scan_id=row["scan_id"], a_score=a, b_score=b) for row, a, b in zip(TEST_ROWS, *RATINGS, strict=True)]
    write_rows("wide.csv", [rows[0] | dict(a_score=""), *rows[1:]])
    metric_rows = run_evaluate("model.csv", "wide.csv:a_score,b_score")
    assert [int(metric_rows[name]["scans"]) for name in ("a_score", "b_score")] == [len(Y) - 1, len(Y)]


@pytest.mark.parametrize("id_column", ["scan_id", "path"])
def test_a_named_column_alone_takes_its_labels_from_the_flag(id_column):
    write_rows(
        "risks.csv", [dict(scan_id=row[id_column], risk=a) for row, a in zip(TEST_ROWS, RATINGS[0], strict=True)]
    )
    flags = ["m=risks.csv:risk", "--data", "m.csv", "--disjoint-patients"]
    assert float(run_evaluate(*flags, "--labels", "any_ever")["m"]["auc"]) == pytest.approx(
        roc_auc_score(Y, RATINGS[0])
    )
    assert "--labels" in get_error_message("evaluate", *flags, "--out", "report")


@pytest.mark.parametrize("flags", [[], ["--data", "m.csv"]])
def test_readings_that_match_no_scan_are_counted(flags):
    unmatched = [dict(scan_id=f"other-{i}", reader=reader, score=3) for i in range(7) for reader in "AB"]
    run_evaluate("model.csv", "--readers", write_rows("long.csv", make_long_rows() + unmatched), *flags)
    assert "For A and B, 7 scans are excluded: the scan_id matches no scan" in read_report()


def test_the_first_sentence_counts_the_scans_of_the_first_table():
    rows = read_rows("model.csv")
    write_rows("model.csv", [row | dict(any_ever="") for row in rows[:20]] + rows[20:])
    run_evaluate("model.csv", "--readers", write_rows("long.csv", make_long_rows()))
    first_screen, patients = read_report().partition("\n## ")[0], {row["patient_id"] for row in rows[20:]}
    assert f"The cohort has {len(Y) - 20} scans of {len(patients)} patients" in first_screen
    assert f"| Events / scans | {Y[20:].sum():g} / {len(Y) - 20} |" in first_screen
