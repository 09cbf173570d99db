"""Write synthetic manifests, predictions and run directories, without any training."""

import json

import numpy as np
from helpers import write_rows
from scipy.special import expit

CONFIG = dict(script="finetune_single", task="sip", mode="cl", init="/private/moco", data="/private/m.csv", seed=7)
SUMMARY = dict(versions={"torch": "2.11.0"}, device="cpu", precision="fp32", arch="densenet121", kept_epoch=2)


def make_cohort(patients=200, seed=0, prefix="pt"):
    """Return two scans a patient, of which the second is not always in SIP. Age and view predict the outcome."""
    rng, rows = np.random.default_rng(seed), []
    for i in range(patients):
        age, view, name = int(rng.integers(30, 90)), rng.choice(["AP", "PA"]), f"{prefix}{i:04}"
        y = int(rng.random() < expit((age - 65) / 10 + (view == "AP") - 1))
        for k in range(2):
            row = dict(scan_id=f"{name}-{k}", patient_id=name, path=f"{name}-{k}.png", hours=24 * k)
            row |= dict(split=["test", "val", "train", "train", "train"][i % 5], sip=int(k == 0 or i % 3 > 0), mip=1)
            row |= dict(left_out="" if row["sip"] else "not from the emergency department", any_ever=y)
            rows.append(row | dict(age=age, view=view, sex="FM"[i % 2]))
    return rows


def get_patient_number(row):
    return int(row["patient_id"][-4:])


def make_predictions(rows, signal=1.5, seed=0, shift=0):
    noise = np.random.default_rng(seed).normal(size=len(rows))
    return [
        {key: row[key] for key in ("scan_id", "patient_id", "any_ever")}
        | dict(any_ever_score=expit(signal * (row["any_ever"] - 0.5) + offset + shift))
        for row, offset in zip(rows, noise, strict=True)
    ]


def write_run(directory, test, val, config=CONFIG, summary=SUMMARY, **scoring):
    directory.mkdir(parents=True)
    for seed, (name, rows) in enumerate(dict(test=test, val=val).items()):
        (directory / f"{name}.csv").write_text("scan_id,patient_id,any_ever,any_ever_score\n")
        if rows:
            write_rows(directory / f"{name}.csv", make_predictions(rows, seed=seed + len(rows), **scoring))
    (directory / "config.json").write_text(json.dumps(config))
    if summary:
        (directory / "summary.json").write_text(json.dumps(summary))
    log = [dict(epoch=1, loss=0.6, val_auc=0.6, val_loss=0.7)]
    (directory / "log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in log))
    return directory


def select_task_scans(rows, task="sip"):
    return [row for row in rows if row[task]]


def write_split_run(directory, rows, task="sip", **options):
    test, val = ([row for row in select_task_scans(rows, task) if row["split"] == split] for split in ("test", "val"))
    return write_run(directory, test, val, CONFIG | dict(task=task), **options)


def write_sweep(directory, rows, is_test=lambda row: row["split"] == "test", folds=5, lr=0.1, **scoring):
    rows = select_task_scans(rows)
    for k in range(folds):
        val = [row for row in rows if not is_test(row) and get_patient_number(row) // 25 % folds == k]
        write_run(directory / f"setting-001/fold-{k}", [], val, **scoring)
    write_run(directory / "best", [row for row in rows if is_test(row)], [], CONFIG | dict(lr=lr), **scoring)
    (directory / "folds").symlink_to("setting-001")
    grid = dict(lr=["0.5", "0.1"], init=["/private/a", "/private/b"])
    (directory / "config.json").write_text(json.dumps(dict(script="sweep over finetune_single", grid=grid, lr=0.5)))
    return directory


def get_outer_fold(row):
    return get_patient_number(row) // 5 % 5


def write_site_sweep(directory, rows):
    """Write a nested sweep with --outer-column site. Site K's logits are shifted by K / 2."""
    sites = sorted({row["site"] for row in rows})
    for k, site in enumerate(sites):
        write_sweep(directory / f"outer-{k}", rows, lambda row, site=site: row["site"] == site, shift=k / 2)
    config = json.loads((directory / "outer-0/config.json").read_text())
    config |= dict(nested=True, outer_column="site", outer_values=sites)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def write_nested_sweep(directory, rows):
    """Each outer fold's scores have a different offset, so a threshold applies only to its fold."""
    for k in range(5):
        write_sweep(
            directory / f"outer-{k}",
            rows,
            lambda row, k=k: get_outer_fold(row) == k,
            4,
            lr=0.1 if k else 0.5,
            shift=k - 2,
        )
    config = json.loads((directory / "outer-0/config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | dict(nested=True)))
    return directory


def write_predictions(path, rows, **columns):
    return write_rows(path, [row | columns for row in make_predictions(rows)])
