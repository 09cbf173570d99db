import re
import subprocess
import sys
import tracemalloc
from html import escape

import numpy as np
import pytest
from helpers import ROOT, get_error_message, read_rows, run_script, write_rows
from sklearn.metrics import average_precision_score, roc_auc_score

from utils import tables


def make_rows(signal, seed=1, n=200):
    y = np.random.default_rng(0).random(n) < 0.3
    risk = 1 / (1 + np.exp(1 - signal * y - np.random.default_rng(seed).normal(size=n)))
    return [dict(scan_id=f"s{i}", patient_id=f"p{i // 4}", any_96h=int(y[i]), any_96h_score=risk[i]) for i in range(n)]


def build_rows(y, scores):
    return [dict(scan_id=i, patient_id=i, x=t, x_score=s) for i, (t, s) in enumerate(zip(y, scores, strict=True))]


def compute_reference_auc(rows):
    return roc_auc_score([row["any_96h"] for row in rows], [row["any_96h_score"] for row in rows])


@pytest.fixture
def evaluate(tmp_path):
    def evaluate_rows(*flags, via=run_script, **files):
        named = [f"{name}={write_rows(tmp_path / f'{name}.csv', rows)}" for name, rows in files.items()]
        out = tmp_path / "report"
        return via("evaluate", *named, "--out", out, *flags) or (
            read_rows(out / "metrics.csv"),
            read_rows(out / "comparisons.csv"),
        )

    return evaluate_rows


def test_single_class_auc_is_blank_with_a_note(evaluate, capsys):
    [row], _ = evaluate(a=build_rows([0, 0, 0], [0.1, 0.2, 0.3]))
    assert row["auc"] == row["low"] == row["delong_low"] == ""
    assert "one class only" in capsys.readouterr().out


def test_scan_ids_without_leading_zeros_are_rejected(evaluate):
    model = [row | {"scan_id": f"{i:03}"} for i, row in enumerate(make_rows(1))]
    reader = [dict(scan_id=i, any_96h_score=i % 5) for i in range(7, 200)]
    assert "'7' is written '007'" in evaluate(model=model, reader=reader, via=get_error_message)


def test_one_positive_has_an_auc_and_no_interval(evaluate):
    [row], _ = evaluate(a=build_rows([0, 0, 1], [0.1, 0.4, 0.3]))
    assert (row["auc"], row["low"], row["delong_high"]) == ("0.5", "", "")


def test_resamples_without_a_positive_are_counted(evaluate, tmp_path):
    [row], _ = evaluate(a=build_rows([0] * 17 + [1, 0, 1], range(20)))
    assert 90 < int(row["undefined_resamples"]) < 155  # 0.9 ** 20 of 1,000
    assert f"x ({row['undefined_resamples']})" in (tmp_path / "report/report.md").read_text()
    assert row["low"] != "" and row["brier"] == ""


def test_identical_and_swapped_models(evaluate):
    _, (ab, ac, bc) = evaluate(a=make_rows(0), b=make_rows(3, seed=2), c=make_rows(0)[::-1])
    assert [ac[key] for key in ("difference", "low", "high", "p_bootstrap", "p_delong")] == ["0", "0", "0", "1", "1"]
    assert float(ab["difference"]) == -float(bc["difference"]) < 0
    assert float(ab["z_delong"]) == -float(bc["z_delong"])
    assert ab["p_bootstrap"] == bc["p_bootstrap"] and float(ab["p_bootstrap"]) == 2 / 1001


def test_patients_are_the_resampling_unit(evaluate):
    once = [row | {"patient_id": row["scan_id"]} for row in make_rows(1)]
    repeated = [row | {"scan_id": f"{row['scan_id']}-{k}"} for row in once for k in range(4)]
    ([single], _), ([by_patient], _), ([by_scan], _) = (
        evaluate(a=once),
        evaluate(a=repeated),
        evaluate("--resample", "scan", a=repeated),
    )
    assert float(by_patient["low"]) == pytest.approx(float(single["low"]))
    assert float(by_patient["delong_low"]) == pytest.approx(float(single["delong_low"]))
    assert float(by_scan["low"]) > float(single["low"]) + 0.02


@pytest.mark.parametrize(
    "change, message",
    [
        ({"any_96h_score": "NaN"}, "line 2: any_96h_score 'NaN'"),
        ({"any_96h": 1 - make_rows(1)[0]["any_96h"]}, "differs"),
        ({"patient_id": "other"}, "in an earlier file"),
        ({"scan_id": "s1"}, "duplicate"),
    ],
)
def test_invalid_predictions_are_rejected(evaluate, change, message):
    first, *rest = make_rows(1)
    assert message in evaluate(a=make_rows(1), b=[first | change, *rest], via=get_error_message)


def test_models_are_compared_on_shared_scans(evaluate):
    a, b = make_rows(1), make_rows(2, seed=2)
    rows, [pair] = evaluate(a=a[:150], b=b[50:])
    assert [row["scans"] for row in [*rows, pair]] == ["150", "150", "100"]
    assert float(pair["difference"]) == pytest.approx(
        compute_reference_auc(a[50:150]) - compute_reference_auc(b[50:150])
    )


def test_reader_study(evaluate, tmp_path):
    a, b = make_rows(1, seed=2)[:80], make_rows(1, seed=3)[:80]
    files = [
        write_rows(
            tmp_path / f"{name}.csv",
            [{"Scan ID": row["scan_id"], "any_96h_score": row["any_96h_score"]} for row in rows[::-1]],
        )
        for name, rows in (("A", a), ("B", b))
    ]
    rows, _ = evaluate("--readers", *files, model=make_rows(5))
    assert [(row["model"], row["scans"], row["patients"]) for row in rows] == [
        (m, "80", "20") for m in ("model", "A", "B", "A + B")
    ]
    mean = [x | {"any_96h_score": x["any_96h_score"] + y["any_96h_score"]} for x, y in zip(a, b, strict=True)]
    assert float(rows[3]["auc"]) == pytest.approx(compute_reference_auc(mean))
    assert f"**{float(rows[0]['auc']):.3f}**" in (tmp_path / "report/report.md").read_text()


def test_stars_compare_with_the_best_reference(evaluate, capsys):
    files = dict(weak=make_rows(0), good=make_rows(1.5), same=make_rows(1.5), best=make_rows(4))
    evaluate("--reference", "weak", "good", **files)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.endswith("*")] == ["best"]


def test_subgroups_from_the_manifest(evaluate, tmp_path):
    rows = make_rows(1)
    manifest = write_rows(
        tmp_path / "m.csv", [dict(scan_id=row["scan_id"], Sex="FM"[i % 2]) for i, row in enumerate(rows)]
    )
    evaluate("--by", "sex", "--data", manifest, a=rows)
    actual = {row["value"]: float(row["auc"]) for row in read_rows(tmp_path / "report/subgroups.csv")}
    assert actual == pytest.approx({"F": compute_reference_auc(rows[::2]), "M": compute_reference_auc(rows[1::2])})


def test_auprc_and_counts_match_scikit_learn(evaluate):
    a = make_rows(1)
    [row, _], [pair] = evaluate(a=a, b=make_rows(1, seed=2))
    y, scores = [row["any_96h"] for row in a], [row["any_96h_score"] for row in a]
    assert float(row["auprc"]) == pytest.approx(average_precision_score(y, scores))
    assert int(row["event_patients"]) == len({row["patient_id"] for row in a if row["any_96h"]})
    delong_error = float(pair["difference"]) / float(pair["z_delong"])
    assert float(pair["detectable_difference"]) == pytest.approx(2.8 * delong_error, rel=0.1)


def test_patient_ids_or_resample_scan_are_required(evaluate, tmp_path):
    rows = make_rows(1)
    anonymous = [{key: value for key, value in row.items() if key != "patient_id"} for row in rows]
    assert "--resample scan" in evaluate(a=anonymous, via=get_error_message)
    partial_manifest = write_rows(tmp_path / "m.csv", rows[:150])
    assert "50 scans, such as s150" in evaluate("--data", partial_manifest, a=anonymous, via=get_error_message)

    [by_scan], _ = evaluate("--resample", "scan", a=anonymous)
    report = (tmp_path / "report/report.md").read_text()
    assert "resamples of scans" in report and "resamples of patients" not in report and by_scan["patients"] == ""
    assert evaluate("--data", write_rows(tmp_path / "m.csv", rows), a=anonymous) == evaluate(a=rows)
    assert "resamples of patients" in (tmp_path / "report/report.md").read_text()


@pytest.mark.parametrize("manifest_label", [lambda y: 1 - y, lambda y: ""])
def test_ground_truth_that_differs_from_the_manifest_is_rejected(evaluate, tmp_path, manifest_label):
    *rest, last = make_rows(1)
    manifest = write_rows(tmp_path / "m.csv", [*rest, last | dict(any_96h=manifest_label(last["any_96h"]))])
    message = evaluate("--data", manifest, a=make_rows(1), via=get_error_message)
    assert "line 201: any_96h" in message and "differs from the predictions' ground truth" in message


@pytest.mark.parametrize("column", ["patient_id", "scan_id"])
def test_a_very_long_id_is_rejected_by_line(evaluate, column):
    first, *rest = make_rows(1)
    assert f"line 2: {column}" in evaluate(a=[first | {column: "x" * 12_000}, *rest], via=get_error_message)


def test_memory_does_not_scale_with_the_longest_cell(evaluate, tmp_path):
    rows = [row | dict(ward="AB"[i % 2], sex="F") for i, row in enumerate(make_rows(1, n=2000))]
    rows[0]["ward"] = "x" * 100_000  # 800 MB, if every cell is padded to it
    tracemalloc.start()
    [row], _ = evaluate("--data", write_rows(tmp_path / "m.csv", rows), "--by", "ward", "--bootstrap", 20, a=rows)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 600e6  # read_table reserves a buffer of 500 MB
    assert float(row["auc"]) == pytest.approx(compute_reference_auc(rows))


@pytest.mark.parametrize("column", ["patient_id", "Scan ID", "path", "stay_id", "MRN", "chart", "seen", "postal"])
def test_identifying_subgroup_columns_are_rejected(evaluate, tmp_path, column):
    rows = make_rows(1)[:120]
    extra = [
        dict(scan_id=row["scan_id"], path=f"{i}.png", stay_id=i // 40, mrn="AB"[i % 2], chart=f"c{i // 4}")
        | dict(seen=f"2020-03-1{i % 3}", postal=11790 + i % 3)
        for i, row in enumerate(rows)
    ]
    assert "no ids" in evaluate(
        "--by", column, "--data", write_rows(tmp_path / "m.csv", extra), a=rows, via=get_error_message
    )
    assert not (tmp_path / "report").exists()


def test_rare_subgroups_are_pooled(evaluate, tmp_path):
    evaluate("--by", "site", a=[row | dict(site="Ann Lee" if i < 8 else "east") for i, row in enumerate(make_rows(1))])
    assert [row["value"] for row in read_rows(tmp_path / "report/subgroups.csv")] == ["(other)", "east"]


def test_mean_over_labels(evaluate):
    rows = [
        a | dict(b=a["any_96h"], b_score=b["any_96h_score"]) for a, b in zip(make_rows(1), make_rows(2, 2), strict=True)
    ]
    (first, second, mean), _ = evaluate("--mean", a=rows)
    assert float(mean["low"]) < float(mean["auc"]) == pytest.approx((float(first["auc"]) + float(second["auc"])) / 2)


def test_torch_is_not_imported():
    code = "import sys, evaluate, reporting.figures; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_names_are_escaped_in_tables_figures_and_html(tmp_path):
    rows = [row | {"scan_id": "=" + row["scan_id"]} for row in make_rows(1)]
    tables.write_rows(tmp_path / "a.csv", list(rows[0]), rows)
    flags = [f"=a|$\\x$_<b>={tmp_path / 'a.csv'}", f"raw={write_rows(tmp_path / 'b.csv', rows)}", "--out", tmp_path]
    run_script("evaluate", *flags)
    assert read_rows(tmp_path / "metrics.csv")[0]["model"] == "'=a|$\\x$_<b>"
    assert read_rows(tmp_path / "comparisons.csv")[0]["scans"] == "200"
    assert r"| =a\|\$\\x\$\_\<b\> |" in (tmp_path / "report.md").read_text()
    assert r"=a\textbar{}\$\textbackslash{}x\$\_\textless{}b" in (tmp_path / "tables.tex").read_text()
    for suffix in ("png", "pdf"):
        figure_names = {file.stem for file in tmp_path.glob(f"*.{suffix}")}
        assert figure_names == {"forest", "calibration", "decision_curve", "risk_by_outcome", "roc"}
    html = (tmp_path / "report.html").read_text()
    assert r"=a|$\x$_&lt;b&gt;" in html and "<b>" not in html and str(tmp_path) not in html
    assert re.findall(r'(?:src|href)="(.{14})', html) == ["data:image/png"] * 5


@pytest.mark.parametrize("name", ["1. first", "- a", "# b", "![x](y.png)", "<script>", "&amp;", "[a](http://x)"])
def test_a_name_stays_text_in_the_html_report(evaluate, tmp_path, name):
    evaluate(f"{name}={write_rows(tmp_path / 'a.csv', make_rows(3))}")
    assert f"<p>{escape(name)} beats chance" in (tmp_path / "report/report.html").read_text()


@pytest.mark.parametrize("module, missing_file", [("markdown_it", "report.html"), ("matplotlib", "roc.png")])
def test_the_optional_packages_are_not_required(evaluate, tmp_path, monkeypatch, capsys, module, missing_file):
    monkeypatch.setitem(sys.modules, module, None)
    evaluate(a=make_rows(1))
    assert "[figures]" in capsys.readouterr().out and not (tmp_path / "report" / missing_file).exists()
    assert (tmp_path / "report/report.md").exists()
