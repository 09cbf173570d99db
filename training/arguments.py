"""Define the flags that scripts share. A flag that is not passed is None until `fill_missing_flags` sets it."""

import argparse
from pathlib import Path
from typing import Any

from cohort.splits import FOLDS
from models import FORMAT_VERSION, HEADS, Encoder
from training import pretrained, run_config, runtime, stages
from training.pretrained import Pretrained
from training.scaling import SCALINGS
from utils.cli import InputError, Range

Defaults = dict[str, Any]  # by argparse `dest`
SHARED_DEFAULTS = dict(recipe="default", init="scratch", seed=0, format_version=FORMAT_VERSION)
SHARED_DEFAULTS |= dict(mode="ft", no_test=False, disjoint_patients=False)
FROZEN_STAGES = 2  # the default for a pretrained encoder
OPTIMIZER_FLAGS = ("lr", "optimizer", "epochs", "batch_size", "weight_decay", "schedule", "batching")


def add_runtime_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="auto", help="cpu, cuda or cuda:N; auto takes a GPU if there is one")
    add("--precision", choices=["auto", *runtime.PRECISIONS], default="auto", help="auto is 16-bit where faster")
    add("--workers", type=Range(int, 0), default=runtime.count_cores(), help="processes that decode images")
    add("--skip-unreadable", action="store_true", help="skip images that cannot be read, and record which")


def add_declaration_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "declare that the model was trained on none of these patients, where its files cannot show that"
    parser.add_argument("--disjoint-patients", action="store_true", default=None, help=help_text)


def add_training_arguments(parser: argparse.ArgumentParser, script: str) -> None:
    parser.set_defaults(script=script, format_version=None)  # a resumed run keeps the behaviour of its version
    add = parser.add_argument
    scalings = ", ".join(SCALINGS)
    add("--out", type=Path, required=True, help="the run directory; the same command resumes it")
    add("--recipe", choices=["default", "paper"], help="paper undoes each departure from its text")
    add("--init", help="chexpert, imagenet, a run directory, a checkpoint's path or URL, hf:NAME or scratch (default)")
    add("--arch", type=pretrained.parse_arch, help="densenet121 (default), another DenseNet, ResNet or ConvNeXt; gmic")
    add("--scaling", nargs="+", help=f"the input that --init expects: {scalings} or MEAN STD; and equalised if it is")
    add("--image-size", type=Range(int, 32, 2048), help="of the encoder's input (default: that of --init, or 224)")
    freeze_help = "freeze the stem and the first N of the encoder's four stages (default: see docs/training.md)"
    add("--freeze-stages", type=Range(int, 0, stages.MAX_FROZEN_STAGES), metavar="N", help=freeze_help)
    add("--seed", type=Range(int, 0, 2**32), help="for weights, order and augmentation (default: 0)")
    add("--cache", type=Path, help="directory of decoded patient images (default: image-cache, beside --out)")
    add("--checkpoint-minutes", type=Range(float, 0), default=5, help="longest time between checkpoints")
    add("--compile", action="store_true", help="torch.compile the encoder, where it trains; for long runs on a GPU")
    add_runtime_arguments(parser)


def add_finetuning_arguments(parser: argparse.ArgumentParser, script: str) -> None:
    add = parser.add_argument
    mode_help = (
        "4.3: cl freezes the encoder; ft (default) trains it; ft-ra augments more. calibrate recalibrates --init"
    )
    initialization_help = "of the classifier. regression (default) is solved on frozen features; random is the paper's"
    add("--data", type=Path, required=True, help="the manifest")
    add_training_arguments(parser, script)
    add("--mode", choices=["cl", "ft", "ft-ra", "calibrate"], help=mode_help)
    add("--initialization", choices=["regression", "zero", "random"], help=initialization_help)
    add("--optimizer", choices=["adam", "sgd"], help="SGD has momentum 0.9 (default: adam)")
    add("--weight-decay", type=Range(float, 0), help="of the optimizer (default: 1e-5)")
    add("--keep-epoch", type=parse_keep_epoch, help="best (default): of least validation loss; last; or a number")
    add("--labels", nargs="+", metavar="COLUMN", help="label columns (default: the task's)")
    add("--head", choices=HEADS, help="hazard is a discrete-time survival model (default: that of --init, or linear)")
    add("--clinical", nargs="+", metavar="COLUMN", help="values known at the scan, such as age")
    add("--fold", choices=[*map(str, range(FOLDS)), "none"], help="to validate on, or none (default: the val split)")
    add("--outer-fold", type=Range(int, 0), help="for sweep.py --nested: the outer fold to test on")
    add("--outer-column", metavar="COLUMN", help="for sweep.py --nested: the column whose values are the outer folds")
    add("--no-test", action="store_true", default=None, help="do not score the test split, as while choosing settings")
    add_declaration_argument(parser)


def parse_keep_epoch(text: str) -> str | int:
    return text if text in ("best", "last") else int(Range(int, 0)(text))


def fill_missing_flags(args: argparse.Namespace, defaults: Defaults) -> Defaults:
    """Set each flag that is still None to its value in `defaults`, and return the values that were set."""
    unset_names = [name for name, value in vars(args).items() if value is None]
    if vars(args).get("scaling") == ["equalised"] and "equalised" in (defaults.get("scaling") or ()):
        unset_names.append("scaling")  # that value leaves the statistics unset
    missing = {name: defaults[name] for name in unset_names if defaults.get(name) is not None}
    vars(args).update(missing)
    return missing


def inherit_recorded_flags(args: argparse.Namespace) -> None:
    """Give each flag that was not passed the value in the config.json of the run that this command resumes."""
    fill_missing_flags(args, runtime.run_on_rank_zero(lambda: run_config.read_resumed_config(args.out, args.script)))


def load_init(args: argparse.Namespace, preloaded: Pretrained | None = None) -> Pretrained:
    """Set the defaults that --init does not influence, seed torch, and load --init unless it is `preloaded`."""
    default_cache = args.out.resolve().parent / "image-cache"  # never inside the run directory, which users share
    fill_missing_flags(args, SHARED_DEFAULTS | {"cache": default_cache})
    runtime.seed_generators(args.seed)
    weights = preloaded or pretrained.load_pretrained(args.init, args.arch, args.scaling, args.image_size)
    if is_gmic(args, weights.encoder) and args.script != "finetune_single":
        raise InputError("GMIC, from --arch or --init, is a single-image model; train it with finetune_single.py")
    if args.freeze_stages and not can_freeze_stages(args, weights.encoder):
        raise InputError("--freeze-stages needs a DenseNet, ResNet or ConvNeXt of torchvision whose weights train")
    return weights


def is_gmic(args: argparse.Namespace, encoder: Encoder) -> bool:
    return "gmic" in (args.arch, encoder.arch_name)


def can_freeze_stages(args: argparse.Namespace, encoder: Encoder) -> bool:
    is_trained = vars(args).get("mode") not in ("cl", "calibrate")
    return is_trained and isinstance(encoder.arch, str) and not is_gmic(args, encoder)


def select_frozen_stages(args: argparse.Namespace, encoder: Encoder) -> int:
    """Return --freeze-stages, or its default if it was not passed."""
    if args.freeze_stages is not None:
        return args.freeze_stages
    is_frozen = can_freeze_stages(args, encoder) and args.init != "scratch" and args.recipe != "paper"
    return FROZEN_STAGES if is_frozen else 0


def list_optimizer_flags(args: argparse.Namespace) -> list[str]:
    """Return the names of the flags passed that only gradient training would use."""
    names = [name for name in OPTIMIZER_FLAGS if getattr(args, name, None) is not None]
    return names + ["keep_epoch"] * (args.keep_epoch not in (None, "best", 0))
