"""Runs the commands of docs/paper.md and docs/cohort.md, as the shell expands them, on small inputs."""

import random
import re
import subprocess

import numpy as np
import public_layouts
from helpers import ROOT, SMALL_RUN_FLAGS, read_rows, run_script, write_rows
from PIL import Image

import sweep
from cohort import synthetic
from reporting import figures
from reporting.figures import write_figures


def read_documented_commands(page):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S))
    launchers = 'python() { echo "$@"; }; torchrun() { echo "${@:3}"; }'
    output = subprocess.check_output(["bash", "-euc", f"{launchers}\n{script}"], text=True)
    return [line.split() for line in output.splitlines()]


def run_page(page):
    for file, *flags in read_documented_commands(page):
        if file == "sweep.py":  # check every value of the grid, and run the first of each
            args, script, shared_argv = sweep.parse_args(flags)
            for name, values in args.grid.items():
                for value in values:
                    script.parse_args([*shared_argv, *sweep.format_flags({name: value}), "--out", "x"])
            flags = [flag.split(",")[0] for flag in flags]
        flags = [
            "scratch" if flag == "imagenet" or (flag == "chexpert" and "--init" in flags) else flag for flag in flags
        ]
        size_flags = [] if file in ("prepare.py", "evaluate.py", "predict.py") else SMALL_RUN_FLAGS
        if "calibrate" in flags or file == "sweep.py" and page == "cohort.md":
            size_flags = ["--image-size", 32, "--workers", 0]  # without --epochs
            size_flags += [] if "calibrate" in flags else ["--labels", "any_96h", "any_ever", "icu_96h"]
        run_script(file.removesuffix(".py"), *flags, *size_flags, *["--bootstrap", 50] * (file == "evaluate.py"))


def write_reader_scores():
    scans, rng = [row["scan_id"] for row in read_rows("manifest.csv") if row["split"] == "test"][:8], random.Random(0)
    write_rows(
        "readers.csv", [dict(scan_id=scan, reader=name, score=rng.randint(1, 5)) for scan in scans for name in "AB"]
    )


def write_nih_layout(root):
    (root / "images").mkdir(parents=True)
    rows = []
    for i in range(10):
        Image.fromarray(np.random.default_rng(i).integers(256, size=(40, 40), dtype=np.uint8)).save(
            root / f"images/{i}.png"
        )
        row = {"Image Index": f"{i}.png", "Finding Labels": ["No Finding", "Effusion"][i % 2], "Follow-up #": 0}
        rows.append(row | {"Patient ID": i, "Patient Age": 50, "Patient Gender": "F", "View Position": "PA"})
    write_rows(root / "Data_Entry_2017.csv", rows)


def test_every_table_of_the_paper(tiny_densenet, tiny_resnet, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sweep, "FOLDS", 2)  # the page has 19 sweeps
    monkeypatch.chdir(tmp_path)
    synthetic.write_cohort(tmp_path, 14, seed=1)
    run_script("prepare", "--scans", "scans.csv", "--events", "events.csv", "--out", "manifest.csv")
    public_layouts.write_mimic_layout(tmp_path / "mimic")
    public_layouts.write_chexpert_layout(tmp_path / "chexpert")
    write_nih_layout(tmp_path / "nih")
    write_reader_scores()
    run_page("paper.md")

    printed = capsys.readouterr().out
    assert "Table 1" in printed and "Figure 1" in printed
    model_counts = {
        directory.name: len({row["model"] for row in read_rows(directory / "metrics.csv")})
        for directory in tmp_path.glob("tables/*")
    }
    assert model_counts == {"sip": 7, "orp": 7, "4": 2, "5": 2, "6": 4}
    monkeypatch.setattr(figures, "write_figures", write_figures)
    run_script("evaluate", "runs/mip", "--data", "manifest.csv", "--labels", "any_96h", "--out", "figure-1")
    assert (tmp_path / "figure-1/event_counts.png").exists() and any(tmp_path.glob("figure-4/*.png"))
    for table, label in (("orp", "oxygen_96h"), ("5", "icu_96h"), ("6", "mortality_96h")):
        assert label in {row["label"] for row in read_rows(tmp_path / "tables" / table / "metrics.csv")}
    assert "AUC of ICU" in (tmp_path / "tables/5/report.md").read_text()


def write_export(directory, patient_count, seed):
    synthetic.write_cohort(directory, patient_count, seed)
    scans = read_rows(directory / "scans.csv")
    event_times = {(row["patient_id"], row["event"]): row["time"] for row in read_rows(directory / "events.csv")}
    image_rows, export = [], {}
    for i, row in enumerate(scans):
        mrn = row["patient_id"]
        image_rows.append(dict(file=row["path"], mrn=mrn, study_dt=row["time"], view="PA" if i % 3 else "AP"))
        icu_at, died_at = event_times.get((mrn, "icu")), event_times.get((mrn, "mortality"))
        export[mrn] = dict(mrn=mrn, age=row["age"], sex=row["sex"], icu_at=icu_at, died_at=died_at)
    write_rows(directory / "scans.csv", image_rows)
    write_rows(directory / "export.csv", list(export.values()))


def test_from_a_wide_export_to_a_report_and_another_site(tiny_densenet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_export(tmp_path, 30, seed=1)
    write_export(tmp_path / "site_b", 16, seed=2)
    (tmp_path / "metadata.csv").write_text(
        re.search(r"```text\n(filename.*?)```", (ROOT / "docs/cohort.md").read_text(), re.S)[1]
    )
    run_page("cohort.md")
    assert [(row["sip"], row["mortality_ever"]) for row in read_rows("manifest.csv")] == [("1", "1"), ("0", "1")]
    assert {row["model"] for row in read_rows("adapted/metrics.csv")} == {"calibrated", "adapted"}
    for report, models, patients in (("report", {"sip", "mip"}, "30"), ("external", {"mip_at_b"}, "16")):
        rows = [row for row in read_rows(f"{report}/metrics.csv") if row["label"] == "any_ever"]
        assert {row["model"]: row["patients"] for row in rows} == dict.fromkeys([*models, "baseline"], patients)
        assert {row["model"] for row in read_rows(f"{report}/operating_points.csv")} == {*models, "baseline"}
        assert "P00" not in (tmp_path / report / "report.md").read_text()
