"""Run a nested sweep on MoCo encoders that never saw the scored patients, by pretraining one for each outer fold.

python -m benchmarks.held_out_moco --data ralo.csv --folds-from runs/imagenet --out runs/moco-held-out
"""

import argparse
import shutil
from pathlib import Path

import moco_pretrain
import sweep
from cohort.splits import FOLDS
from utils.tables import read_table, write_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--folds-from", type=Path, required=True, help="any finished nested sweep of --data")
    parser.add_argument("--folds", type=int, nargs="+", default=range(FOLDS), help="the outer folds to run")
    parser.add_argument("--out", type=Path, required=True, help="becomes a nested sweep for evaluate.py")
    args, moco_flags = parser.parse_known_args()
    table, cache_flags = read_table(args.data, ["path"]), ["--cache", str(args.out.parent / "image-cache")]
    for fold in args.folds:
        directory = args.out / f"pretraining-{fold}"
        scored = set(read_table(args.folds_from / f"outer-{fold}/best/test.csv", ["patient_id"])["patient_id"])
        columns = {"path": table.read_paths(), "patient_id": table["patient_id"]}
        columns["split"] = ["test" if patient in scored else "train" for patient in table["patient_id"]]
        write_table(directory / "images.csv", columns)
        moco_flags_of_fold = ["--data", str(directory / "images.csv"), "--out", str(directory / "moco")]
        moco_pretrain.main([*moco_flags_of_fold, "--init", "imagenet", *cache_flags, *moco_flags])

        script_argv = ["finetune_single", "--data", str(args.data), "--init", str(directory / "moco"), "--mode", "cl"]
        sweep.main(["--out", str(directory / "sweep"), "--nested", "--", *script_argv, *cache_flags])
        shutil.copytree(directory / f"sweep/outer-{fold}", args.out / f"outer-{fold}", dirs_exist_ok=True)
        for name in ("config.json", "summary.json"):
            shutil.copy(directory / "sweep" / name, args.out)


if __name__ == "__main__":
    main()
