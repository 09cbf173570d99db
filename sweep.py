"""Choose settings by stratified 5-fold cross-validation (4.3, 4.5), then train the best and score the test split once.

python sweep.py --out runs/sweep --grid lr=1e-4,1e-3 optimizer=adam,sgd -- finetune_single --data manifest.csv
python sweep.py --out runs/sweep --grid init=runs/a,runs/b --devices cuda:0 cuda:1 -- train_mip --data manifest.csv
python sweep.py --out runs/nested --nested -- finetune_single --data manifest.csv --init imagenet --mode cl
"""

import argparse
import contextlib
import io
import itertools
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import finetune_single
import train_mip
from cohort import manifest
from cohort.splits import FOLDS
from pretrained.sources import Pretrained
from training import config, distributed, run_directory
from training.run_directory import format_flags
from utils import cli, devices
from utils.cli import DivergenceExit, InputError
from utils.files import OutputDirectory, read_json, write_json
from utils.tables import read_table, to_snake_case, write_rows

SCRIPTS = {"finetune_single": finetune_single, "train_mip": train_mip}
SWEEP_OUTPUTS = ("**/*.pt", "**/fold-*/summary.json", "sweep.csv", "folds", "outer-*/sweep.csv", "outer-*/folds")
SKIP_REASON = "the other patients do not include both outcomes"
INNER_FOLD_FILES = ("checkpoint.pt", "config.json", ".lock", *run_directory.RECORD_FILES)  # then deleted


class Setting(NamedTuple):
    values: dict[str, str]  # of the grid's flags
    argv: list[str]  # of the training script
    flags: config.Flags
    preloaded: Pretrained | None  # weights that no job changes, so that all can share them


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


def parse_grid_value(name: str, text: str) -> Any:
    """Return a value for `format_flags`. A switch takes true or false; a list takes values with spaces between them."""
    if name in ("labels", "clinical", "scaling"):
        return text.split()
    return {"true": True, "false": False, "": None}.get(text, text)


def resolve_settings(args: argparse.Namespace, script: ModuleType, shared_argv: list[str]) -> dict[str, Setting]:
    """Check every setting before the first run."""
    settings = {}
    weights: dict[str, Pretrained] = {}
    for i, combination in enumerate(itertools.product(*args.grid.values())):
        values = dict(zip(args.grid, combination, strict=True))
        argv = [*shared_argv, *format_flags({name: parse_grid_value(name, text) for name, text in values.items()})]
        script_args = script.parse_args([*argv, "--out", str(args.out)])
        key = repr([script_args.init, script_args.arch, script_args.scaling, script_args.image_size])
        weights[key] = config.load_init(script_args, weights.get(key))
        flags = script.select_flags(script_args, weights[key])
        is_shared = flags.mode == "cl" and flags.init != "scratch"  # random weights depend on the seed
        argv += ["--cache", str(flags.cache)]
        settings[f"setting-{i:03}"] = Setting(values, argv, flags, weights[key] if is_shared else None)
    return settings


def list_trainable_folds(flags: config.Flags, folds: Sequence[int]) -> list[int]:
    """Return the validation folds that leave both classes of some label to train on."""
    scans = config.read_scans(flags._replace(fold="none", clinical=[]))
    splits = {k: np.where(scans.folds == k, "val", scans.split) for k in folds}
    return [k for k, split in splits.items() if scans._replace(split=split).get_trainable_mask().any()]


def run_in_process(script: ModuleType, jobs: Iterator[tuple[Path, Setting]]) -> Iterator[tuple[Path, int]]:
    """Run the jobs in this process, because importing torch takes longer than a fit. Yield each one's exit status."""
    for directory, setting in jobs:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                script.main([*setting.argv, "--out", str(directory)], setting.preloaded)
            yield directory, 0
        except DivergenceExit:
            yield directory, DivergenceExit.STATUS


def run_in_parallel(
    script: ModuleType, jobs: Iterator[tuple[Path, Setting]], device_names: Sequence[str]
) -> Iterator[tuple[Path, int]]:
    """Run one job at a time on each device, and yield each one's exit status."""
    running: dict[int, tuple[Path, subprocess.Popen]] = {}
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        while True:
            for slot, device in enumerate(device_names):
                if slot not in running and (job := next(jobs, None)):
                    if run_directory.compute_source_digest() != run_directory.SOURCE_DIGEST:
                        raise InputError("the code was edited during this sweep; revert that, and run it again")
                    directory, setting = job
                    command = [sys.executable, script.__file__, *setting.argv, "--out", directory, "--device", device]
                    running[slot] = directory, subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
            if not running:
                return
            time.sleep(0.1)
            for slot, (directory, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    yield directory, process.returncode
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        for _, process in running.values():
            process.terminate()  # it saves a checkpoint first
            process.wait()


def rank_settings(out: Path, settings: dict[str, Setting], folds: list[int], label: str | None) -> str:
    """Write and print sweep.csv, and return the best setting's name."""
    aucs, losses = np.full((2, len(settings), len(folds)), np.nan)
    is_diverged = np.array([(out / name / "diverged").exists() for name in settings])
    if is_diverged.all():
        raise InputError("every setting diverged; try lower learning rates")
    for i, name in itertools.compress(enumerate(settings), ~is_diverged):
        results = [read_json(out / name / f"fold-{k}/summary.json") for k in folds]
        aucs[i] = np.array([result["val_aucs"].get(label) if label else result["val_auc"] for result in results], float)
        losses[i] = np.array([result["val_loss"] for result in results], float)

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

    rows = []
    names = list(settings)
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
    """Make `folds` a link to the best setting or, on a file system without symbolic links, a copy of it."""
    link = out / "folds"
    if link.is_symlink() and link.readlink().match("setting-*"):
        link.unlink()
    if not os.path.lexists(link):
        try:
            link.symlink_to(best_setting)
        except OSError:
            ignore = shutil.ignore_patterns(*(INNER_FOLD_FILES if out.match("outer-*") else ["checkpoint.pt"]))
            shutil.copytree(out / best_setting, out / ".folds.partial", ignore=ignore, dirs_exist_ok=True).rename(link)
    elif not any(link.glob("fold-*/val.csv")):
        raise InputError(f"{link} is not this sweep's; move it, and run the command again")


def run_sweep(
    args: argparse.Namespace, script: ModuleType, settings: dict[str, Setting], outer_fold: int | None, folds: list[int]
) -> None:
    """Cross-validate every setting outside the test split or `outer_fold`, and then train the best on all folds."""
    out = args.out if outer_fold is None else args.out / f"outer-{outer_fold}"
    outer_argv = format_flags({"outer_fold": outer_fold, "outer_column": args.outer_column})
    jobs = {
        out / name / f"fold-{k}": setting._replace(argv=[*setting.argv, *outer_argv, "--fold", str(k), "--no-test"])
        for name, setting in settings.items()
        for k in folds
    }
    if not (args.nested and (out / "best/model.pt").exists()):  # else this outer fold is finished
        pending = (job for job in jobs.items() if not (job[0].parent / "diverged").exists())
        finished = run_in_parallel(script, pending, args.devices) if args.devices else run_in_process(script, pending)
        for directory, status in tqdm(finished, "folds", len(jobs), leave=False, disable=None):
            if status == DivergenceExit.STATUS:
                (directory.parent / "diverged").touch()  # the setting's other folds are skipped
            elif status:
                raise SystemExit(status)
    best_name = rank_settings(out, settings, folds, args.rank_by)
    link_folds(out, best_name)

    # The final run has no validation split, so it stops at the folds' median kept epoch.
    best = settings[best_name]
    final_flags = {"fold": "none", "device": args.devices[0] if args.devices else None, "out": out / "best"}
    if best.flags.keep_epoch == "best":
        results = [read_json(out / best_name / f"fold-{k}/summary.json") for k in folds]
        validated = [result for result in results if result["val_auc"] is not None] or results
        final_flags["keep_epoch"] = statistics.median_high(result["kept_epoch"] for result in validated)
    script.main([*best.argv, *outer_argv, *format_flags(final_flags)], best.preloaded)
    for directory, name in itertools.product(jobs if args.nested else (), INNER_FOLD_FILES):
        (directory / name).unlink(missing_ok=True)


@distributed.handle_torch_errors
def main(argv: Sequence[str] | None = None) -> None:
    args, script, shared_argv = parse_args(argv)
    settings = resolve_settings(args, script, shared_argv)
    flags = settings["setting-000"].flags
    table = read_table(flags.data, list(filter(None, ["patient_id", args.rank_by, args.outer_column])))
    outer_values = manifest.list_outer_values(table, args.outer_column) if args.outer_column else []
    inner_folds = {}
    for outer_fold in range(len(outer_values) or FOLDS) if args.nested else [None]:
        folds = [k for k in range(FOLDS) if args.outer_column or k != outer_fold]
        outer_flags = flags._replace(outer_fold=outer_fold, outer_column=args.outer_column)
        inner_folds[outer_fold] = list_trainable_folds(outer_flags, folds)
    skipped_folds = {outer_fold: SKIP_REASON for outer_fold, folds in inner_folds.items() if not folds}
    if len(skipped_folds) == len(inner_folds):
        raise InputError(f"{flags.data}: no fold leaves both a positive and a negative scan to train on")

    sweep_config = flags._asdict() | {name: vars(args)[name] for name in ("grid", "rank_by", "nested", "outer_column")}
    sweep_config |= {"script": f"sweep over {script.__name__}", "outer_values": outer_values or None}
    with run_directory.lock_directory(args.out):
        devices.configure_device(args.devices[0] if args.devices else flags.device, flags.precision)
        if not run_directory.validate_or_write_config(args.out, sweep_config, SWEEP_OUTPUTS):
            for marker in args.out.glob("**/setting-*/diverged"):  # from an earlier config
                marker.unlink()
        elif run_directory.has_other_source(args.out):
            if len(list(args.out.glob("**/best/model.pt"))) >= len(inner_folds) - len(skipped_folds):
                return print(f"{args.out} is already finished. {run_directory.OTHER_SOURCE_NOTE}")
            hint = "Resume it with that code, or choose another --out"
            raise InputError(f"other code began the sweep in {args.out}, and results are never mixed. {hint}")
        epoch_selection = "median of the folds" if flags.keep_epoch == "best" else "fixed"
        with OutputDirectory(args.out, "sweep").replace_files(delete_stale=False) as staging:
            write_json(staging / "summary.json", {"skipped_folds": skipped_folds, "epoch_selection": epoch_selection})
        for outer_fold, folds in inner_folds.items():
            if folds:
                run_sweep(args, script, settings, outer_fold, folds)
            else:
                name = f"{args.outer_column} {outer_values[outer_fold or 0]}" if outer_values else f"fold {outer_fold}"
                print(f"Skipping {name}: {SKIP_REASON}")


if __name__ == "__main__":
    main()
