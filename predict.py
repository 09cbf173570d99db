"""Write risks for one image, a directory or a scans table, from one trained model or the mean of several.

python predict.py --model runs/sip --data image.dcm --out risks.csv
python predict.py --model runs/mip --data scans.csv --out risks.csv --heatmaps heatmaps
python predict.py --model runs/sweep/folds/* --data manifest.csv --split test --out risks.csv
python predict.py --model runs/moco --data images --embeddings features.npz
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import data
import models
from cohort import clinical, held_out, manifest
from cohort.labels import TASKS
from cohort.predictions import compute_model_id, write_predictions
from imaging.cache import ImageReader, get_cache_side
from imaging.record import read_record
from inference import heatmaps, scoring
from training import config, distributed
from utils import cli, devices, times
from utils.cli import InputError
from utils.files import open_atomic, protect_inputs
from utils.tables import write_table


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.build_parser(__doc__)
    add = parser.add_argument
    add("--model", type=Path, nargs="+", required=True, help="run directories or model.pt files; several are averaged")
    add("--data", type=Path, required=True, help="an image, a directory of images, a scans table or a manifest")
    add("--out", type=Path, help="the predictions file to write")
    add("--embeddings", type=Path, metavar="FILE.npz", help="write scan_id and features, from any model")
    add("--split", choices=["train", "val", "test"], help="score only this split of a manifest")
    add("--task", choices=TASKS, help="score only this task's scans of a manifest")
    add("--time-format", type=times.parse_time_format, help="for MIP: the unit or format of times, as in prepare.py")
    add("--heatmaps", type=Path, metavar="DIR", help="also draw class activation maps over the images")
    add("--heatmap-label", help="the risk that the maps explain (default: any_96h, or else the first label)")
    add("--cache", type=Path, help="read through this directory of decoded images (default: write no copies)")
    config.add_declaration_argument(parser)
    config.add_runtime_arguments(parser)
    args = parser.parse_args(argv)
    if not args.out and (args.heatmaps or args.disjoint_patients or not args.embeddings):
        parser.error("--out is required, except with --embeddings alone")
    if args.out and args.embeddings and args.out.resolve() == args.embeddings.resolve():
        parser.error("--out and --embeddings must be different files")
    if args.heatmap_label and not args.heatmaps:
        parser.error("--heatmap-label needs --heatmaps")
    return args


def print_exclusions(status: np.ndarray) -> None:
    for reason, count in Counter(status[~held_out.is_held_out(status)]).items():
        print(f"{count:,} of {len(status):,} scans cannot be evaluated: {held_out.EXCLUSION_DESCRIPTIONS[reason]}")
    if held_out.SAME_ID in status or held_out.UNCHECKED in status:
        print(held_out.DECLARATION_HINT)


@distributed.handle_torch_errors
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device, _ = devices.configure_device(args.device, "fp32")
    if args.precision not in ("auto", "fp32"):
        print(f"--precision {args.precision} applies only to training steps; risks are always computed in fp32")
    files = [models.find_model_file(source) for source in args.model]
    ensemble, labels = scoring.load_ensemble(files, device, needs_risks=bool(args.out))
    encoders = list(dict.fromkeys(model.encoder for model in ensemble))
    if args.embeddings and len(encoders) > 1:
        raise InputError(f"--embeddings needs one encoder, but these models have {len(encoders)}; pass one --model")
    if args.heatmap_label not in (None, *labels):
        raise InputError(f"--heatmap-label {args.heatmap_label}: the model's labels are {', '.join(labels)}")

    # The scans to score, and the models' other inputs.
    risk_models = ensemble if args.out else []
    needs_history = any(isinstance(model, models.MultiImageModel) for model in risk_models)
    table, header_errors = scoring.read_scans_table(args.data, risk_models, args.skip_unreadable)
    ids = {"scan_id": manifest.read_scan_ids(table)}
    if "patient_id" in table:
        ids["patient_id"] = table.read_ids("patient_id")
    patients = ids.get("patient_id", ids["scan_id"])
    paths = table.read_paths()
    rows = scoring.select_rows(table, args.split, args.task)
    for model in risk_models:
        clinical.check_training_ranges(table, model.clinical_columns, rows, len({patients[i] for i in rows}))
    clinical_values = [clinical.encode_columns(table, model.clinical_columns) for model in risk_models]
    ground_truth, in_task = scoring.read_ground_truth(table, risk_models, labels if args.out else [], args.task)
    hours = manifest.read_hours(table, args.time_format) if needs_history else None
    lateral_rows = np.flatnonzero(manifest.get_lateral_mask(table))
    skipped_file = (args.out or args.embeddings).with_suffix(".skipped.csv")
    for output in filter(None, [args.out, args.embeddings, skipped_file]):
        protect_inputs(output, [args.data, *files, *paths])
        scoring.check_replaceable(output)
    heatmap_names = patients if needs_history else ids["scan_id"]
    if args.heatmaps:
        protected_paths = [args.data, args.out, args.embeddings, *files, *paths]
        heatmaps.check_outputs(args.heatmaps, [heatmap_names[i] for i in rows], protected_paths)

    # Each image is decoded once, and encoded once by each encoder.
    image_rows = rows if hours is None else data.Sequences(patients, hours, lateral_rows).get_member_rows(rows)
    reader = ImageReader(args.cache, get_cache_side(encoders[0]), args.workers, args.skip_unreadable)
    features, fingerprints, read_errors = scoring.encode_files(
        reader, encoders, [paths[i] for i in image_rows], with_fingerprints=bool(args.out)
    )
    if problems := [*header_errors, *read_errors.values()]:
        write_table(skipped_file, {"problem": problems})
    unreadable_rows = image_rows[list(read_errors)]
    rows = np.setdiff1d(rows, unreadable_rows)
    scored_ids = {name: [cells[i] for i in rows] for name, cells in ids.items()}
    if args.embeddings:
        with open_atomic(args.embeddings, "wb") as file:
            np.savez(file, scan_id=scored_ids["scan_id"], features=features[0][np.searchsorted(image_rows, rows)])
        print(f"Wrote {encoders[0].width:,} features for each of {len(rows):,} scans to {args.embeddings}")
    if not args.out:
        return

    sequences = None if hours is None else data.Sequences(patients, hours, np.union1d(lateral_rows, unreadable_rows))
    classifiers = [
        scoring.FeatureClassifier(model, image_rows, features[encoders.index(model.encoder)], sequences, values)
        for model, values in zip(ensemble, clinical_values, strict=True)
    ]
    risks = np.mean([classifier.compute_risks(rows, labels) for classifier in classifiers], 0)
    if count := (~np.isfinite(risks)).any(1).sum():
        raise InputError(f"{count:,} scans have non-finite risks; the weights of --model are unusable")

    # Ground truth is written only where an AUC on it is free of leakage.
    fingerprints = {int(image_rows[i]): fingerprint for i, fingerprint in fingerprints.items()}
    records = [read_record(file, model.index_checksum, True) for file, model in zip(files, ensemble, strict=True)]
    patient_ids = ids.get("patient_id")
    status = scoring.check_leakage(records, rows, patient_ids, paths, fingerprints, reader, args.disjoint_patients)
    status[~in_task[rows]] = held_out.OUTSIDE_TASK
    print_exclusions(status)
    ground_truth = {label: np.where(held_out.is_held_out(status), y[rows], np.nan) for label, y in ground_truth.items()}
    provenance = {"model_id": ["+".join(map(compute_model_id, files))] * len(rows), "leakage": status.tolist()}
    write_predictions(args.out, scored_ids, labels, risks, ground_truth, provenance)
    if len(rows) == 1:
        for label, risk in zip(labels, risks[0], strict=True):
            print(f"{label:>28}  {risk:.3f}")
    print(f"Wrote risks for {len(rows):,} scans to {args.out}. Research use only.")

    if args.heatmaps:
        label = args.heatmap_label or ("any_96h" if "any_96h" in labels else labels[0])
        maps = heatmaps.compute_maps(classifiers, rows, paths, label)
        scans = map(heatmaps.ScoredScan, rows, [paths[i] for i in rows], risks[:, labels.index(label)], maps)
        heatmaps.write_heatmaps(args.heatmaps, scans, heatmap_names, hours, label)
        print(f"Drew {label} over the images in {args.heatmaps}; these are patient images")


if __name__ == "__main__":
    main()
