import json
import shutil
import statistics
from pathlib import Path

import pytest
from helpers import RESNET_RUN_FLAGS, SMALL_RUN_FLAGS, get_error_message, read_rows, run_script, write_rows

import models
import sweep
from training import run_directory


def test_sweep_ranks_resumes_skips_diverged_settings_and_tests_once(tiny_densenet, manifest, tmp_path):
    out = tmp_path / "sweep"
    script_argv = ["--", "finetune_single", "--data", manifest, *SMALL_RUN_FLAGS]
    script_argv += "--mode cl --initialization zero".split()
    run_script("sweep", "--out", out, "--grid", "lr=1e38,0,1e-2", *script_argv)
    best, second, last = read_rows(out / "sweep.csv")
    assert (last["lr"], last["status"]) == ("1e38", "diverged") and float(best["val_auc"]) > float(second["val_auc"])
    assert list(out.rglob("test.csv")) == [out / "best/test.csv"]
    assert json.loads((out / "best/config.json").read_text())["lr"] == float(best["lr"])
    val_scans = [row["scan_id"] for file in out.glob("folds/*/val.csv") for row in read_rows(file)]
    assert sorted(val_scans) == sorted(row["scan_id"] for row in read_rows(manifest) if row["split"] != "test")

    mtimes = {file: file.stat().st_mtime_ns for file in out.rglob("*.pt")}
    run_script("sweep", "--out", out, "--grid", "lr=1e38,0,1e-2", *script_argv)
    assert mtimes == {file: file.stat().st_mtime_ns for file in out.rglob("*.pt")}
    copy = shutil.copytree(out, tmp_path / "copy")  # follows symlinks
    run_script("sweep", "--out", copy, "--grid", "lr=1e38,0,1e-2", *script_argv)
    assert read_rows(copy / "sweep.csv") == read_rows(out / "sweep.csv")
    (copy / "sweep.csv").write_text("edited")
    assert "sweep.csv" in get_error_message("sweep", "--out", copy, "--grid", "lr=1e38,0,1e-2", *script_argv)
    assert (copy / "sweep.csv").read_text() == "edited"
    assert "--grid" in get_error_message("sweep", "--out", out, "--grid", "lr=1", *script_argv)


def test_parallel_sweep_equals_a_serial_one(manifest, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "FOLDS", 1)  # each job is a process that imports torch
    argv = ["--grid", "lr=1e38,1e-2", "--", "finetune_single", "--data", manifest, *RESNET_RUN_FLAGS]
    argv += "--mode cl --initialization zero".split()
    run_script("sweep", "--out", tmp_path / "serial", *argv)
    run_script("sweep", "--out", tmp_path / "parallel", "--devices", "cpu", "cpu", *argv)
    best, last = read_rows(tmp_path / "parallel/sweep.csv")
    assert [best, last] == read_rows(tmp_path / "serial/sweep.csv") and last["status"] == "diverged"


def test_nested_sweep_scores_each_patient_once_while_held_out(tiny_densenet, manifest, tmp_path, capsys):
    out = tmp_path / "nested"
    script_argv = ["--", "finetune_single", "--data", manifest, *SMALL_RUN_FLAGS, "--mode", "cl", "--epochs", 2]
    run_script("sweep", "--out", out, "--nested", *script_argv)
    assert capsys.readouterr().out.count("Wrote") == 5
    assert {file.name for file in out.glob("outer-*/setting-*/*/*")} == {"val.csv", "summary.json", "log.jsonl"}
    all_patients, test_scans = {row["patient_id"] for row in read_rows(manifest)}, []
    for outer in out.glob("outer-*"):
        test_rows = read_rows(outer / "best/test.csv")
        val_patients = {row["patient_id"] for file in outer.glob("folds/*/val.csv") for row in read_rows(file)}
        assert val_patients == all_patients - {row["patient_id"] for row in test_rows}
        final, *folds = (json.loads(file.read_text()) for file in sorted(outer.glob("[bf]*/**/summary.json")))
        assert final["scans"]["train"] + len(test_rows) == len(read_rows(manifest))
        assert final["kept_epoch"] == statistics.median_high(f["kept_epoch"] for f in folds if f["val_auc"] is not None)
        test_scans += [row["scan_id"] for row in test_rows]
    assert sorted(test_scans) == sorted(row["scan_id"] for row in read_rows(manifest))

    mtimes = {file: file.stat().st_mtime_ns for file in out.rglob("*.pt")}
    run_script("sweep", "--out", out, "--nested", *script_argv)
    assert mtimes == {file: file.stat().st_mtime_ns for file in out.rglob("*.pt")}
    assert "--nested" in get_error_message("sweep", "--out", out, *script_argv)
    run_script("evaluate", out, "--out", tmp_path / "report")
    rows = [row for row in read_rows(tmp_path / "report/metrics.csv") if row["label"].startswith("any")]
    assert {row["patients"] for row in rows} == {str(len(all_patients))}


@pytest.mark.parametrize("name", ["folds/notes.txt", "sweep.csv", "outer-2/folds/notes.txt"])
def test_sweep_leaves_a_users_file_unchanged(name, manifest, tmp_path):
    file = tmp_path / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("notes")
    message = get_error_message(
        "sweep", "--out", tmp_path, "--", "finetune_single", "--data", manifest, *RESNET_RUN_FLAGS
    )
    assert "choose another --out" in message and file.read_text() == "notes"


def test_outer_column_holds_out_each_site(tiny_densenet, manifest, tmp_path):
    rows = [row | {"site": "ab"[int(row["patient_id"][1:]) % 2]} for row in read_rows(manifest)]
    rows[0]["site"] = "b"  # this patient is at both sites
    out, table = tmp_path / "sweep", write_rows(tmp_path / "m.csv", rows)
    script_argv = ["--", "finetune_single", "--data", table, *"--image-size 32 --mode cl --workers 0".split()]
    run_script("sweep", "--out", out, "--nested", "--outer-column", "site", *script_argv)
    for index, site in enumerate("ab"):
        test_rows = read_rows(out / f"outer-{index}/best/test.csv")
        assert [row["scan_id"] for row in test_rows] == [row["scan_id"] for row in rows if row["site"] == site]
        val_patients = {
            row["patient_id"] for file in out.glob(f"outer-{index}/folds/*/val.csv") for row in read_rows(file)
        }
        assert val_patients == {row["patient_id"] for row in rows} - {row["patient_id"] for row in test_rows}


@pytest.mark.parametrize("has_events", [True, False])
def test_every_site_that_can_be_trained_is_scored(has_events, tiny_densenet, manifest, tmp_path, capsys):
    """Site b has five patients. Without an event among them, nothing can be trained for site a."""
    rows = [row | {"site": "ab"[row["patient_id"] < "P0005"]} for row in read_rows(manifest)]
    for row in rows:
        if row["site"] == "b":
            row["any_ever"] = int(has_events and row["patient_id"] == "P0000")
    out, flags = tmp_path / "sweep", "--image-size 32 --mode cl --workers 0 --labels any_ever".split()
    script_argv = ["--", "finetune_single", "--data", write_rows(tmp_path / "m.csv", rows), *flags]
    run_script("sweep", "--out", out, "--nested", "--outer-column", "site", *script_argv)
    assert [(out / f"outer-{k}/best/test.csv").exists() for k in (0, 1)] == [has_events, True]
    assert ("Skipping site a" in capsys.readouterr().out) != has_events
    run_script("evaluate", out, "--out", tmp_path / "report")
    assert read_rows(tmp_path / "report/metrics.csv")[0]["patients"] == ("30" if has_events else "5")


def test_sweep_resumes_only_with_the_same_flags_and_code(tiny_densenet, manifest, tmp_path, monkeypatch, capsys):
    out = tmp_path / "sweep"
    argv = ["sweep", "--out", out, "--", "finetune_single", "--data", manifest, *"--image-size 32 --mode cl".split()]
    run_script(*argv, "--clinical", "age", "sex")
    expected = (out / "best/test.csv").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(run_directory, "SOURCE_DIGEST", "edited")
        run_script(*argv, "--clinical", "age", "sex")
        assert "Other code made that run" in capsys.readouterr().out
        shutil.rmtree(out / "best")
        assert "other code began the sweep" in get_error_message(*argv, "--clinical", "age", "sex")
    assert get_error_message(*argv).endswith("add --clinical age sex")
    run_script(*argv, "--clinical", "age", "sex")
    assert (out / "best/test.csv").read_bytes() == expected


def test_sweep_needs_no_symbolic_links(tiny_densenet, manifest, tmp_path, monkeypatch):
    def fail_to_link(*_):
        raise OSError(95, "Operation not supported")

    monkeypatch.setattr(Path, "symlink_to", fail_to_link)
    out = tmp_path / "sweep"
    run_script("sweep", "--out", out, "--", "finetune_single", "--data", manifest, *"--image-size 32 --mode cl".split())
    assert len(list(out.glob("folds/*/model.pt"))) == 5 and models.load(out).labels == models.load(out / "best").labels
