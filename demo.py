"""Run the whole study on a small synthetic cohort, in under two minutes on a CPU, and print each command.

python demo.py --out runs/demo
"""

import importlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from cohort import synthetic
from training import run_directory
from utils import cli
from utils.cli import Range

NOTICE = "The demo's data is synthetic: its AUCs show that the code works, and say nothing about patients."
STEPS = {
    "Label each scan, and split the patients (section 2)": (
        "prepare --scans {out}/cohort/scans.csv --events {out}/cohort/events.csv --seed {seed} --out {out}/manifest.csv"
    ),
    "Pretrain without labels (3.1)": "moco_pretrain {training} --epochs 1 --out {out}/moco",
    "Fine-tune the single-image model (3.2)": (
        "finetune_single {training} --task sip --mode ft --init {out}/moco --epochs 2 --batch-size 64 --out {out}/sip"
    ),
    "Train the multi-image model (3.3), here on a frozen encoder to save time": (
        "train_mip {training} --mode cl --init {out}/sip --epochs 5 --keep-epoch last --lr 1e-3 --dropout 0.1 "
        "--out {out}/mip"
    ),
    "Score scans as you would new ones, without labels": (
        "predict --model {out}/mip --data {out}/cohort/scans.csv --out {out}/risks.csv"
    ),
    "Compare the two models, and one without images, on the same test scans (Table 5)": (
        "evaluate {out}/sip {out}/mip --data {out}/manifest.csv --baseline age sex earlier_films --out {out}/report"
    ),
}
TRAINING = "--data {out}/manifest.csv --image-size 32 --seed {seed}"


@cli.handle_errors
def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.build_parser(__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), help="the directory for all outputs")
    parser.add_argument("--patients", type=Range(int, 20), default=260, help="the cohort's size")
    parser.add_argument("--seed", type=Range(int, 0), default=0, help="for the cohort and the training")
    args = parser.parse_args(argv)
    if (args.out / "manifest.csv").exists() and not (args.out / "config.json").exists():
        raise cli.InputError(f"{args.out} holds a manifest that is not the demo's; choose another --out")

    print(NOTICE)
    with run_directory.lock_directory(args.out):
        config = {"script": "demo", **vars(args)}
        if not run_directory.validate_or_write_config(args.out, config, ["*.pt", "cohort/events.csv"]):
            synthetic.write_cohort(args.out / "cohort", args.patients, args.seed)
        for title, template in STEPS.items():
            tokens = template.replace("{training}", TRAINING).split()
            script, *flags = (token.format(out=args.out, seed=args.seed) for token in tokens)
            print(f"\n# {title}\n$ python {script}.py {shlex.join(flags)}\n", flush=True)
            importlib.import_module(script).main(flags)
    print(NOTICE)


if __name__ == "__main__":
    main()
