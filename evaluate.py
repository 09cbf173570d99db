"""Turn predictions into the paper's tables (4.3 to 4.6): AUCs with intervals, paired tests, calibration and figures.

python evaluate.py runs/sip runs/mip --out report
python evaluate.py runs/sweep --data manifest.csv --baseline age sex view --sensitivity 0.9 --by sex --out report
python evaluate.py mip=runs/mip/test.csv --readers reader_scores.xlsx:reader_1,reader_2,scan_id=file --out readers
python evaluate.py risks_b.csv --data site_b.csv --origin runs/sweep site_a.csv --baseline age --out external

Each FILE is [NAME=]PATH[:COLUMN,...]. A COLUMN holds one model's or reader's scores; scan_id=COLUMN names the ids.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from reporting import fits, inputs, origin, output
from reporting.analysis import Analysis
from reporting.study import Study
from utils import cli
from utils.cli import Range


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.build_parser(__doc__)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="predictions files, or the directories of runs or sweeps")
    add("--out", type=Path, required=True, help="the report's directory")
    add("--data", type=Path, help="the scored scans' manifest; adds the cohort's tables and Figure 1")
    add("--baseline", nargs="+", default=[], metavar="COLUMN", help="add a model of these columns, or earlier_films")
    add("--sensitivity", type=Range(float, 0.01, 1), help="add operating points, with thresholds from validation")
    add("--origin", nargs="+", type=Path, default=[], metavar="PATH", help="each file's run, then the runs' manifest")
    add("--disjoint-patients", action="store_true", help="declare that no scored patient was used in training")
    add("--by", nargs="+", default=[], metavar="COLUMN", help="also report each subgroup of these columns")
    add("--readers", nargs="+", default=[], metavar="FILE", help="readers' scores; adds their mean and ICC")
    add("--shared", action="store_true", help="use only scans that every file has, as --readers does")
    add("--reference", nargs="+", metavar="NAME", help="stars compare with the best of these (default: the first file)")
    add("--labels", nargs="+", default=[], metavar="LABEL", help="report only these labels")
    add("--mean", action="store_true", help="add the mean AUC over the labels that have an interval")
    add("--resample", choices=["patient", "scan"], default="patient", help="the unit of intervals and tests")
    add("--bootstrap", type=Range(int, 1, 100_000), default=1000, help="the number of bootstrap replicates")
    add("--seed", type=Range(int, 0), default=0, help="the random seed of the bootstrap")
    args = parser.parse_intermixed_args(argv)
    args.origin_data = args.origin.pop() if args.origin and not args.origin[-1].is_dir() else None
    if (args.baseline or args.origin_data) and not args.data:
        parser.error("--baseline, and a manifest in --origin, need the scored scans' manifest as --data")
    if args.baseline and args.origin and not args.origin_data:
        parser.error("with --baseline, end --origin with the manifest that those runs were trained on")
    return args


def check_choices(flag: str, values: Sequence[str], choices: Sequence[str]) -> None:
    if unknown := [name for name in values if name not in choices]:
        raise cli.InputError(f"{flag} {unknown[0]}: not one of {', '.join(choices)}")


@cli.handle_errors
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)

    # Join the predictions by scan, and keep each model's held-out scans.
    manifest = inputs.read_manifest(args.data) if args.data else None
    origin_manifest = inputs.read_manifest(args.origin_data) if args.origin_data else None
    sources = inputs.read_sources(args.files, args.readers, manifest, args.labels)
    if args.origin:
        origin.attach_runs(sources, args.origin)
    study = Study(sources, manifest, origin_manifest, args.disjoint_patients)
    origin.exclude_leakage(study)
    check_choices("--labels", args.labels, study.labels)
    study.labels = list(dict.fromkeys(args.labels or study.labels))

    # Select thresholds and fit the baseline, on patients who are not scored.
    if args.sensitivity:
        fits.select_thresholds(study, args.sensitivity)
    if args.baseline:
        fits.add_baseline(study, args.baseline)

    # The reader study (4.6) compares everyone on the same scans, and adds the readers' average.
    if len(study.readers) > 1:
        study.add_reader_average()
    if args.shared or study.readers:
        study.restrict_to_shared_scans()
    references = args.reference or list(study.models)[:1]
    check_choices("--reference", references, list(study.scores))

    # Section 4.3: each AUC has a bootstrap interval, and models are compared by their paired differences in AUC.
    analysis = Analysis(study, args.resample, args.bootstrap, args.seed, args.mean)
    metric_rows = analysis.compute_metrics()
    results = {
        "metrics": metric_rows,
        "comparisons": analysis.compare_models(),
        "subgroups": analysis.compute_subgroup_metrics(args.by),
        "operating_points": analysis.compute_operating_points(metric_rows) if args.sensitivity else [],
        "agreement": analysis.compute_agreement(),
    }
    output.write_report(args.out, analysis, results, references, args.by)


if __name__ == "__main__":
    main()
