"""Pretrain MoCo without the patients of some outer folds, and score those folds of a nested sweep with that encoder.

python -m benchmarks.held_out_moco --data ralo.csv --folds-from runs/imagenet --folds 0 1 --out runs/held-out
python -m benchmarks.held_out_moco --data ralo.csv --folds-from runs/imagenet --folds 2 3 4 --out runs/held-out

Other flags are passed to moco_pretrain.py.
"""

import argparse
import shutil
from pathlib import Path

import moco_pretrain
import sweep
from utils.tables import read_table, write_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--folds-from", type=Path, required=True, help="any finished nested sweep of --data")
    parser.add_argument("--folds", nargs="+", required=True, help="the outer folds that this encoder never sees")
    parser.add_argument("--out", type=Path, required=True, help="becomes a nested sweep for evaluate.py")
    args, moco_flags = parser.parse_known_args()
    directory = args.out / f"pretraining-{'-'.join(args.folds)}"
    cache_flags = ["--cache", str(args.out.parent / "image-cache")]

    test_files = [args.folds_from / f"outer-{fold}/best/test.csv" for fold in args.folds]
    scored_patients = {patient for file in test_files for patient in read_table(file, ["patient_id"])["patient_id"]}
    table = read_table(args.data, ["path"])
    columns = {"path": table.read_paths(), "patient_id": table["patient_id"]}
    columns["split"] = ["test" if patient in scored_patients else "train" for patient in table["patient_id"]]
    write_table(directory / "images.csv", columns)
    moco_argv = ["--data", str(directory / "images.csv"), "--init", "imagenet", "--out", str(directory / "moco")]
    moco_pretrain.main([*moco_argv, *cache_flags, *moco_flags])

    script_argv = ["finetune_single", "--data", str(args.data), "--init", str(directory / "moco"), "--mode", "cl"]
    sweep.main(["--out", str(directory / "sweep"), "--nested", "--", *script_argv, *cache_flags])
    for fold in args.folds:
        shutil.copytree(directory / f"sweep/outer-{fold}", args.out / f"outer-{fold}", dirs_exist_ok=True)
    for name in ("config.json", "summary.json"):
        shutil.copy(directory / "sweep" / name, args.out)


if __name__ == "__main__":
    main()
