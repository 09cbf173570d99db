"""Build a manifest of labels, tasks and splits from a hospital's tables or a public data set (Section 2).

python prepare.py --scans metadata.csv --image-root images --where finding=COVID-19 --time-format days \\
  --columns path=filename time=offset icu=went_icu after_icu=in_icu mortality=survival:N/Y --out manifest.csv
python prepare.py --scans scans.csv --events events.csv --out manifest.csv
python prepare.py --scans dicom_directory --patients export.xlsx --test-after 2020-06-30 --out manifest.csv
python prepare.py --dataset ralo --root ralo --out manifest.csv
python prepare.py --dataset mimic --root mimic-cxr-jpg --mimic-iv mimic-iv --out manifest.csv
"""

import argparse
import functools
import json
import os
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from cohort import exports, public_data, splits, timeline
from cohort.labels import ADVERSE, OTHER_EVENTS, TASKS, WINDOWS, is_lateral, label_scans, normalize_event_name
from cohort.manifest import EXCLUSIONS_COLUMN
from cohort.timeline import Cohort
from utils import cli, times
from utils.cli import InputError
from utils.files import protect_inputs
from utils.tables import encode_ids, match_names, write_table

UNCERTAIN = {"blank": np.nan, "positive": 1.0, "negative": 0.0}
EXPORT_FLAGS = ("events", "patients", "image_root", "columns", "where", "na_values", "time_format", "test_after")


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.build_parser(__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    scans_help = "a table of path, patient_id, time and any outcomes, or a DICOM directory"
    source.add_argument("--scans", type=Path, help=scans_help)
    source.add_argument("--dataset", choices=["ralo", "hannover", "nih", "chexpert", "mimic"], help="a public data set")
    add = parser.add_argument
    add("--events", type=Path, help="a table of patient_id, event and time")
    add("--patients", type=Path, help="a table with a row for each patient or stay: outcomes, and any other columns")
    add("--image-root", type=Path, metavar="DIR", help="where relative paths start (default: the table's directory)")
    add_list = functools.partial(add, nargs="+", action="extend", default=[])
    column_help = "rename columns in any table. EVENT=COLUMN:YES/NO lists an outcome's values; :time[/NO] marks times"
    add_list("--columns", metavar="NAME=COLUMN", help=column_help)
    add_list("--where", metavar="COLUMN=VALUE[,VALUE]", help="conditions that a scan must meet; also !=, <, <=, >, >=")
    add_list("--na-values", metavar="[COLUMN=]VALUE", help="further missing-value codes, such as -1 or age=999")
    add("--root", type=Path, help="the public data set's directory")
    add("--mimic-iv", type=Path, metavar="DIR", help="MIMIC-IV's directory, which gives --dataset mimic its events")
    add("--out", type=Path, required=True, help="the manifest to write; if it exists, its patients keep their splits")
    adverse_help = f"the adverse events (default: {' '.join(ADVERSE)}; severe for --dataset ralo)"
    add("--adverse", nargs="+", type=normalize_event_name, metavar="NAME", help=adverse_help)
    add("--same-day", choices=["exclude", "event-after"], default="exclude", help="for events on a scan's date")
    time_help = f"{', '.join(times.TIME_FORMATS)}, or a strptime pattern. Numeric times always need it"
    add("--time-format", type=times.parse_time_format, help=time_help)
    add("--test-after", type=date.fromisoformat, metavar="YYYY-MM-DD", help="test on patients first scanned after it")
    add("--uncertain", choices=UNCERTAIN, default="blank", help="what CheXpert's and MIMIC's uncertain labels become")
    add("--seed", type=int, default=0, help="for the splits")
    args = parser.parse_args(argv)
    if bool(args.dataset) != bool(args.root):
        parser.error("--dataset and --root go together")
    for name in EXPORT_FLAGS:
        if args.dataset and getattr(args, name):
            parser.error(f"--{name.replace('_', '-')} goes with --scans, not with --dataset")
    if args.image_root and (args.scans.is_dir() or not args.image_root.is_dir()):
        parser.error(f"--image-root {args.image_root}: expected a directory, and a table as --scans")
    if args.uncertain != "blank" and args.dataset not in ("chexpert", "mimic"):
        parser.error("--uncertain goes with --dataset chexpert or mimic")
    if args.mimic_iv and args.dataset != "mimic":
        parser.error("--mimic-iv goes with --dataset mimic")
    args.adverse = list(dict.fromkeys(args.adverse or (["severe"] if args.dataset == "ralo" else ADVERSE)))
    if reserved := {"any", *OTHER_EVENTS, ""} & set(args.adverse):
        parser.error(f"--adverse: '{reserved.pop()}' is reserved; rename that event")
    return args


def read_cohort(args: argparse.Namespace) -> Cohort:
    if args.scans:
        paths = {flag: path for flag in ("scans", "events", "patients") if (path := getattr(args, flag))}
        protect_inputs(args.out, paths.values())
        schema = exports.Schema(args.columns, args.adverse, args.time_format)
        return exports.read_export(paths, schema, args.where, args.na_values, args.image_root)
    if args.dataset == "mimic":
        return public_data.read_mimic(args.root.resolve(), UNCERTAIN[args.uncertain], args.mimic_iv)
    if args.dataset == "chexpert":
        return public_data.read_chexpert(args.root.resolve(), UNCERTAIN[args.uncertain])
    readers = {"ralo": public_data.read_ralo, "hannover": public_data.read_hannover, "nih": public_data.read_nih}
    return readers[args.dataset](args.root.resolve())


def count_repeated_exposures(cohort: Cohort) -> int:
    """Return the number of frontal scans within 60 s after another of their patient, plus that of lateral scans."""
    seconds = np.where(cohort.times.date_only, np.nan, cohort.times.ms) / 1000
    group = 2 * encode_ids(cohort.patients) + is_lateral(cohort.columns["view"])
    order = np.lexsort((seconds, group))
    return int(((np.diff(group[order]) == 0) & (np.diff(seconds[order]) <= 60)).sum())


def print_counts(manifest: Mapping[str, Any], adverse: Sequence[str]) -> None:
    """Print the cohort's counterparts of the paper's Table 1 and Figure 1."""
    patient = encode_ids(manifest["patient_id"])
    test = np.array(manifest["split"]) == "test"
    tasks = {task: manifest[task] for task in TASKS if task in manifest}
    print(f"\nTable 1{'scans':>27}{'patients':>36}")
    print(" " * 8 + f"{'{train, val}':>14}{'test':>10}{'total':>10}" * 2)
    for task, mask in (tasks or {"all": np.ones_like(test)}).items():
        groups = [mask & ~test, mask & test, mask]
        counts = [group.sum() for group in groups] + [len(np.unique(patient[group])) for group in groups]
        print(f"{task.upper():8}" + ("{:>14,}{:>10,}{:>10,}" * 2).format(*counts))
    if not tasks:
        print("\nNo events or outcome columns were given, so there are no prognosis labels")
        return
    print(f"\n{'Figure 1: scans followed by':28}" + "".join(f"{window:>9}" for window in WINDOWS))
    for task, events in (("sip", [*adverse, "any"]), ("mip", [*adverse, "any"]), ("orp", ["oxygen"])):
        for event in events:
            columns = [manifest[f"{event}_{window}"][tasks[task]] for window in WINDOWS]
            cells = ["-" if np.isnan(y).all() else f"{(y == 1).sum():,}" for y in columns]
            print(f"{task.upper():8}{event:20}" + "".join(f"{cell:>9}" for cell in cells))


@cli.handle_errors
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    cohort = read_cohort(args)
    if not cohort.paths:
        raise InputError(f"{args.root}: its table has no scans")
    for reason, count in cohort.excluded.items():
        print(f"{count:>7,} excluded from the manifest: {reason}")
    if args.test_after:
        cohort.splits = splits.split_by_date(cohort, args.test_after)
    from_dicom = bool(args.scans) and args.scans.is_dir()
    if from_dicom and (pair_count := count_repeated_exposures(cohort)):
        hint = "if they are two series of one exposure, remove one series, or it is counted twice"
        print(f"{pair_count:,} pairs of scans of one patient and view are at most 60 seconds apart; {hint}")

    hours = times.compute_elapsed_hours(cohort.patients, cohort.times)
    timeline.normalize_times(cohort, from_dicom)
    event_after = args.same_day == "event-after"
    if not cohort.events and (event_after or args.adverse != list(ADVERSE)):
        raise InputError("--same-day and --adverse need events; give --events, --patients or outcome columns")
    labels, observed_hours = label_scans(cohort, args.adverse, event_after) if cohort.events else ({}, {})
    if labels and (unrecorded := [name for name in (*args.adverse, "oxygen") if name not in cohort.events]):
        print(f"Not recorded for any patient, so their labels are blank: {', '.join(unrecorded)}")
    split, fold = splits.assign_splits(cohort, labels, args.seed, args.out)

    prefix = os.path.realpath(args.out.parent) + os.sep  # images below the manifest can move with it
    columns = {
        "scan_id": cohort.scan_ids,
        "patient_id": cohort.patients,
        "path": [path.removeprefix(prefix) for path in cohort.paths],
        "hours": None if np.isnan(hours).all() else hours,
        "split": split,
        "fold": fold,
        **labels,
        **cohort.findings,
        "ed": cohort.ed,
        "stay_id": cohort.stays,
        EXCLUSIONS_COLUMN: [json.dumps(cohort.excluded)] + [""] * (len(cohort.paths) - 1) if cohort.excluded else None,
    }
    manifest: dict[str, Any] = {name: values for name, values in columns.items() if values is not None}
    for name in cohort.columns:
        if match_names(name, manifest | observed_hours):
            raise InputError(f"prepare generates the column '{name}'; rename yours with --columns NEW_NAME={name}")
    write_table(args.out, manifest | cohort.columns | observed_hours)
    print_counts(manifest, args.adverse)
    print(f"\nWrote {len(cohort.paths):,} scans to {args.out}")


if __name__ == "__main__":
    main()
