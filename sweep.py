"""Choose settings by stratified 5-fold cross-validation (4.3, 4.5), then train the best and score the test split once.

python sweep.py --out runs/sweep --grid lr=1e-4,1e-3 optimizer=adam,sgd -- finetune_single --data manifest.csv
python sweep.py --out runs/sweep --grid init=runs/a,runs/b --devices cuda:0 cuda:1 -- train_mip --data manifest.csv
python sweep.py --out runs/nested --nested -- finetune_single --data manifest.csv --init imagenet --mode cl
"""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import finetune_single
import train_mip
from cohort import manifest
from cohort.splits import FOLDS
from training import arguments, finetuning, run_config, runtime
from training.jobs import Job, UniqueLineWriter, run_jobs
from training.pretrained import Pretrained
from utils import cli
from utils.cli import InputError
from utils.files import OutputDirectory, write_json
from utils.run_files import read_json, read_log
from utils.tables import Table, read_table, to_snake_case, write_rows

SCRIPTS = {"finetune_single": finetune_single, "train_mip": train_mip}
SWEEP_OUTPUTS = ("**/*.pt", "**/fold-*/summary.json", "sweep.csv", "folds", "outer-*/sweep.csv", "outer-*/folds")


class Setting(NamedTuple):
    values: dict[str, str]  # of the grid's flags
    argv: list[str]  # of the training script
    flags: argparse.Namespace  # with their defaults
    preloaded: Pretrained | None


def parse_args(argv: Sequence[str] | None) -> tuple[argparse.Namespace, ModuleType, list[str]]:
    """Return the sweep's flags, the training script, and the script's argv."""
    parser = cli.build_parser(__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the sweep's directory; the same command resumes it")
    add("--grid", nargs="+", default=[], metavar="FLAG=A,B", help="values to try for any of the script's flags")
    add("--rank-by", type=to_snake_case, metavar="LABEL", help="the validation AUC to rank by (default: their mean)")
    add("--nested", action="store_true", help="score every patient once, by a sweep over the other four fifths")
    add("--outer-column", metavar="COLUMN", help="with --nested: each value, such as a site, is one outer fold")
    add("--devices", nargs="+", default=[], help="run one job on each at a time, such as cuda:0 cuda:1")
    argv = list(sys.argv[1:] if argv is None else argv)
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:separator_index])
    script, *shared_argv = argv[separator_index + 1 :] or [""]
    if Path(script).stem not in SCRIPTS:
        parser.error(f"end with: -- {{{','.join(SCRIPTS)}}} FLAGS")
    grid = {}
    for item in args.grid:
        name, equals, values = item.partition("=")
        name = name.replace("_", "-")
        if not equals or name in grid:
            parser.error("--grid takes each flag once, as in lr=1e-4,1e-3")
        grid[name] = values.split(",")
    shared_flags = {token[2:].partition("=")[0] for token in shared_argv if token.startswith("--")}
    if reserved := {"out", "fold", "outer-fold", "outer-column", "no-test"} & {*grid, *shared_flags}:
        parser.error(f"the sweep sets the script's --{reserved.pop()} itself")
    if args.outer_column and not args.nested:
        parser.error("--outer-column needs --nested")
    args.grid = grid
    return args, SCRIPTS[Path(script).stem], shared_argv


def format_flags(values: dict[str, Any]) -> list[str]:
    """A switch takes true or false; a list takes values with spaces between them, or nothing."""
    argv = []
    for name, value in values.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True or value == "true":
            argv.append(flag)
        elif isinstance(value, list) or name in ("labels", "clinical", "scaling"):
            argv += [flag, *(value if isinstance(value, list) else value.split())] if value else []
        elif value is not False and value not in ("false", ""):
            argv += [flag, str(value)]
    return argv


def resolve_settings(args: argparse.Namespace, script: ModuleType, shared_argv: list[str]) -> dict[str, Setting]:
    """Check every setting before the first run. One that the sweep has not started still gets its recorded flags."""
    recorded = run_config.read_resumed_config(args.out, f"sweep over {script.__name__}")
    arguments.fill_missing_flags(args, recorded)
    settings, weights = {}, dict[str, Pretrained]()
    for i, combination in enumerate(itertools.product(*args.grid.values())):
        values = dict(zip(args.grid, combination, strict=True))
        argv = [*shared_argv, *format_flags(values)]
        flags = script.parse_args([*argv, "--out", str(args.out)])
        argv += format_flags(arguments.fill_missing_flags(flags, run_config.get_sweep_flags(recorded, vars(flags))))
        key = repr([flags.init, flags.arch, flags.scaling, flags.image_size])
        weights[key] = finetuning.resolve_flags(flags, script.select_defaults, weights.get(key))
        is_shared = flags.mode == "cl" and flags.init != "scratch"  # random weights depend on the seed
        argv += ["--cache", str(flags.cache)]
        settings[f"setting-{i:03}"] = Setting(values, argv, flags, weights[key] if is_shared else None)
    return settings


def find_untrainable_folds(table: Table, flags: argparse.Namespace, column: str, values: list[str]) -> dict[int, str]:
    """Return the reason for each value of `column` whose outer fold leaves nothing to train on."""
    task = flags.task or "sip"
    labels = [name for name in flags.labels or manifest.get_label_names(table, task) if name in table]
    if not labels:  # the training script reports that
        return {}
    y, patients = manifest.read_labels(table, labels, task), np.array(table["patient_id"])
    is_labelled = manifest.get_task_mask(table, task) & ~np.isnan(y).all(1)
    reasons = {}
    for fold, value in enumerate(values):
        is_train = is_labelled & ~np.isin(patients, patients[np.array(table[column]) == value])
        if len(set(patients[is_train])) < 2 or not ((y[is_train] == 1).any(0) & (y[is_train] == 0).any(0)).any():
            reasons[fold] = "the other patients do not include both outcomes"
            print(f"Skipping {column} {value}: {reasons[fold]}")
    if len(reasons) == len(values):
        raise InputError(f"--outer-column {column}: no outer fold can be trained")
    return reasons


def read_result(run_directory: Path) -> dict[str, Any]:
    """Return a finished run's validation results and its kept epoch. Format version 1 has only the log."""
    if summary := read_json(run_directory / "summary.json"):
        return summary
    last_line = read_log(run_directory)[-1]
    return last_line | {"kept_epoch": last_line["epoch"]}


def rank_settings(out: Path, settings: dict[str, Setting], folds: list[int], label: str | None) -> str:
    """Write and print sweep.csv, and return the best setting's name."""
    aucs, losses = np.full((2, len(settings), len(folds)), np.nan)
    is_diverged = np.array([(out / name / "diverged").exists() for name in settings])
    if is_diverged.all():
        raise InputError("every setting diverged; try lower learning rates")
    for i, name in itertools.compress(enumerate(settings), ~is_diverged):
        results = [read_result(out / name / f"fold-{k}") for k in folds]
        aucs[i] = np.array([result["val_aucs"].get(label) if label else result["val_auc"] for result in results], float)
        losses[i] = np.array([result.get("val_loss") for result in results], float)

    # A fold without both outcomes, or whose patients one --init was trained on, counts for no setting.
    for scores in (aucs, -losses):
        is_scored = ~np.isnan(scores).all(1)
        common_folds = ~np.isnan(scores[is_scored]).any(0) & is_scored.any()
        if common_folds.any():
            break
    else:
        raise InputError(f"{out}: no fold has labelled validation scans that are held out from every --init")
    if scores is not aucs and len(settings) > 1:
        print(f"{out}: no fold has a validation AUC under every setting, so they are ranked by validation loss")

    rows, names = [], list(settings)
    for i in np.argsort(-scores[:, common_folds].mean(1), kind="stable"):  # NaN is last
        mean, sd = aucs[i, common_folds].mean(), aucs[i, common_folds].std()
        status = "diverged" if is_diverged[i] else "no validation AUC" if np.isnan(mean) else "done"
        by_fold = {f"fold_{k}": auc for k, auc in zip(folds, aucs[i], strict=True)}
        values = settings[names[i]].values
        rows.append({**values, "val_auc": mean, "val_auc_sd": sd, **by_fold, "status": status, "folder": names[i]})
        score = f"validation AUC {mean:.4f} +/- {sd:.4f}" if status == "done" else status
        print(f"{out / names[i]}  {score:32}", *(f"{name}={value}" for name, value in values.items()))
    with OutputDirectory(out, "sweep").replace_files(delete_stale=False) as staging:
        write_rows(staging / "sweep.csv", list(rows[0]), rows)
    return str(rows[0]["folder"])


def link_folds(out: Path, best_setting: str) -> None:
    """Copying a sweep can turn the link into a directory, which then already holds the best setting's folds."""
    link = out / "folds"
    if link.is_symlink() and link.readlink().match("setting-*"):
        link.unlink()
    if not os.path.lexists(link):
        link.symlink_to(best_setting)
    elif not any(link.glob("fold-*/val.csv")):
        raise InputError(f"{link} is not this sweep's; move it, and run the command again")


def run_sweep(
    args: argparse.Namespace, script: ModuleType, settings: dict[str, Setting], outer_fold: int | None
) -> None:
    """Cross-validate every setting outside the test split or `outer_fold`, and then train the best on all folds."""
    out, outer_argv, folds = args.out, [], list(range(FOLDS))
    if outer_fold is not None:
        out = args.out / f"outer-{outer_fold}"
        outer_argv = format_flags({"outer_fold": outer_fold, "outer_column": args.outer_column or ""})
        folds = [k for k in folds if args.outer_column or k != outer_fold]
    jobs = [
        Job(out / name / f"fold-{k}", [*setting.argv, *outer_argv, "--fold", str(k), "--no-test"], setting.preloaded)
        for name, setting in settings.items()
        for k in folds
    ]
    if not (args.nested and (out / "best/model.pt").exists()):  # else this outer fold is finished
        run_jobs(script, jobs, args.devices)
    best_name = rank_settings(out, settings, folds, args.rank_by)
    link_folds(out, best_name)

    # The final run has no validation split, so it stops at the folds' median kept epoch.
    best, final_flags = settings[best_name], {"fold": "none", "device": args.devices[0] if args.devices else ""}
    if best.flags.keep_epoch == "best":
        results = [read_result(out / best_name / f"fold-{k}") for k in folds]
        validated = [result for result in results if result["val_auc"] is not None] or results
        final_flags["keep_epoch"] = statistics.median_high(result["kept_epoch"] for result in validated)
    Job(out / "best", [*best.argv, *outer_argv, *format_flags(final_flags)], best.preloaded).run_script(script)
    for job in jobs if args.nested else ():  # inner checkpoints take gigabytes
        (job.directory / "checkpoint.pt").unlink(missing_ok=True)


@runtime.handle_errors
def main(argv: Sequence[str] | None = None) -> None:
    args, script, shared_argv = parse_args(argv)
    settings = resolve_settings(args, script, shared_argv)
    first = settings["setting-000"]
    table = read_table(first.flags.data, list(filter(None, ["patient_id", args.rank_by, args.outer_column])))
    outer_values = manifest.list_outer_values(table, args.outer_column) if args.outer_column else []
    skipped_folds = find_untrainable_folds(table, first.flags, args.outer_column, outer_values) if outer_values else {}

    passed_flags = vars(script.parse_args([*first.argv, "--out", str(args.out)]))
    config = vars(first.flags) | {name: vars(args)[name] for name in ("grid", "rank_by", "nested", "outer_column")}
    config |= {"script": f"sweep over {script.__name__}", "outer_values": outer_values or None}
    config["passed_flags"] = {name: value for name, value in passed_flags.items() if value is not None}
    with run_config.lock_directory(args.out), contextlib.redirect_stdout(UniqueLineWriter(sys.stdout)):
        runtime.configure_device(args.devices[0] if args.devices else first.flags.device, first.flags.precision)
        if not run_config.validate_or_write_config(args.out, config, SWEEP_OUTPUTS):
            for marker in args.out.glob("**/setting-*/diverged"):  # from an earlier config
                marker.unlink()
        epoch_selection = "median of the folds" if first.flags.keep_epoch == "best" else "fixed"
        with OutputDirectory(args.out, "sweep").replace_files(delete_stale=False) as staging:
            write_json(staging / "summary.json", {"skipped_folds": skipped_folds, "epoch_selection": epoch_selection})
        for outer_fold in range(len(outer_values) or FOLDS) if args.nested else [None]:
            if outer_fold not in skipped_folds:
                run_sweep(args, script, settings, outer_fold)


if __name__ == "__main__":
    main()
