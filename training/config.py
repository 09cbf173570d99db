"""Define the flags that scripts share, and resolve them once, into an immutable named tuple."""

import argparse
from collections import namedtuple
from pathlib import Path
from typing import Any

import numpy as np
import torchvision

from cohort import clinical, manifest
from cohort.splits import FOLDS
from imaging.cache import ImageReader
from models import HEADS, Encoder, MultiImageModel, RiskModel
from pretrained import external, sources
from pretrained.sources import Pretrained
from training.dataset import LabelledDataset, load_labelled_dataset
from utils import devices
from utils.cli import InputError, Range
from utils.tables import read_table

Flags = Any  # a named tuple, with a field for each flag's `dest`
Defaults = dict[str, Any]  # by `dest`, for the flags that were not passed
FROZEN_STAGES = 2  # the default for a pretrained encoder
FINETUNING_DEFAULTS = dict(task="sip", keep_epoch="best", optimizer="adam", weight_decay=1e-5, head="linear")
OPTIMIZER_FLAGS = ("lr", "optimizer", "batch_size", "weight_decay", "schedule", "batching")
ARCHS = [*torchvision.models.list_models(torchvision.models, include=["densenet*", "*resne*", "convnext*"]), "gmic"]


def add_runtime_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="auto", help="cpu, cuda or cuda:N; auto takes a GPU if there is one")
    precision_help = "of training steps; auto is 16-bit where faster. Risks are always computed in fp32"
    add("--precision", choices=["auto", *devices.PRECISIONS], default="auto", help=precision_help)
    add("--workers", type=Range(int, 0), default=devices.count_cores(), help="processes that decode images")
    add("--skip-unreadable", action="store_true", help="skip images that cannot be read, and record which")


def add_declaration_argument(parser: argparse.ArgumentParser) -> None:
    help_text = "declare that the model was trained on none of these patients, where its files cannot show that"
    parser.add_argument("--disjoint-patients", action="store_true", help=help_text)


def add_training_arguments(parser: argparse.ArgumentParser, script: str) -> None:
    parser.set_defaults(script=script)
    add = parser.add_argument
    scalings = ", ".join(external.SCALINGS)
    add("--out", type=Path, required=True, help="the run directory; the same command resumes it")
    add("--recipe", choices=["default", "paper"], default="default", help="paper is as in docs/paper.md")
    add("--init", default="scratch", help="or chexpert, imagenet, a run, a checkpoint's path or URL, or hf:NAME")
    add("--arch", choices=ARCHS, metavar="NAME", help="a DenseNet (default: densenet121), ResNet or ConvNeXt; gmic")
    add("--scaling", nargs="+", help=f"the input that --init expects: {scalings} or MEAN STD; and equalised if it is")
    add("--image-size", type=Range(int, 32, 2048), help="of the encoder's input (default: that of --init, or 224)")
    freeze_help = "freeze the stem and the first N of the encoder's four stages (default: see docs/training.md)"
    add("--freeze-stages", type=Range(int, 0, 3), metavar="N", help=freeze_help)
    add("--seed", type=Range(int, 0, 2**32), default=0, help="for weights, order and augmentation")
    add("--cache", type=Path, help="directory of decoded patient images (default: image-cache, beside --out)")
    add("--checkpoint-minutes", type=Range(float, 0), default=5, help="longest time between checkpoints")
    add("--compile", action="store_true", help="torch.compile the encoder, where it trains; for long runs on a GPU")
    add_runtime_arguments(parser)


def add_finetuning_arguments(parser: argparse.ArgumentParser, script: str) -> None:
    add = parser.add_argument
    mode_help = "4.3: cl freezes the encoder; ft trains it; ft-ra augments more. calibrate recalibrates --init"
    initialization_help = "of the classifier (default: regression in cl; else stored, which is that of --init, or zero)"
    add("--data", type=Path, required=True, help="the manifest")
    add_training_arguments(parser, script)
    add("--mode", choices=["cl", "ft", "ft-ra", "calibrate"], default="ft", help=mode_help)
    add("--initialization", choices=["regression", "stored", "zero", "random"], help=initialization_help)
    add("--optimizer", choices=["adam", "sgd"], help="SGD has momentum 0.9 (default: adam)")
    add("--weight-decay", type=Range(float, 0), help="of the optimizer (default: 1e-5)")
    add("--keep-epoch", type=parse_keep_epoch, help="best (default): of least validation loss; last; or a number")
    add("--labels", nargs="+", metavar="COLUMN", help="label columns (default: the task's)")
    add("--head", choices=HEADS, help="hazard is a discrete-time survival model (default: that of --init, or linear)")
    add("--clinical", nargs="+", metavar="COLUMN", help="values known at the scan, such as age")
    add("--fold", choices=[*map(str, range(FOLDS)), "none"], help="to validate on, or none (default: the val split)")
    add("--outer-fold", type=Range(int, 0), help="for sweep.py --nested: the outer fold to test on")
    add("--outer-column", metavar="COLUMN", help="for sweep.py --nested: the column whose values are the outer folds")
    add("--no-test", action="store_true", help="do not score the test split, as while choosing settings")
    add_declaration_argument(parser)


def parse_keep_epoch(text: str) -> str | int:
    return text if text in ("best", "last") else int(Range(int, 0)(text))


def load_init(args: argparse.Namespace, preloaded: Pretrained | None = None) -> Pretrained:
    """Seed torch, and load --init unless it is `preloaded`."""
    devices.seed_generators(args.seed)
    pretrained = preloaded or sources.load_pretrained(args.init, args.arch, args.scaling, args.image_size, args.seed)
    encoder = pretrained.encoder
    if is_gmic(args, encoder) and args.script != "finetune_single":
        raise InputError("GMIC, from --arch or --init, is a single-image model; train it with finetune_single.py")
    if args.freeze_stages and not _can_freeze_stages(args, encoder):
        raise InputError("--freeze-stages needs a DenseNet, ResNet or ConvNeXt of torchvision whose weights train")
    encoder.equalised |= args.script == "moco_pretrain"  # Appendix A normalises every histogram
    if not preloaded:
        print(f"Encoder: {encoder.arch_name} from {args.init}. Input scaling: {external.describe_scaling(encoder)}")
    return pretrained


def is_gmic(args: argparse.Namespace, encoder: Encoder) -> bool:
    return "gmic" in (args.arch, encoder.arch_name)


def _can_freeze_stages(args: argparse.Namespace, encoder: Encoder) -> bool:
    is_trained = vars(args).get("mode") not in ("cl", "calibrate")
    return is_trained and isinstance(encoder.arch, str) and not is_gmic(args, encoder)


def select_frozen_stages(args: argparse.Namespace, encoder: Encoder) -> int:
    """Return --freeze-stages, or its default if it was not passed."""
    if args.freeze_stages is not None:
        return args.freeze_stages
    is_frozen = _can_freeze_stages(args, encoder) and args.init != "scratch" and args.recipe != "paper"
    return FROZEN_STAGES if is_frozen else 0


def get_cache_directory(args: argparse.Namespace) -> Path:
    return args.cache or args.out.resolve().parent / "image-cache"  # never inside the run directory, which users share


def resolve_flags(args: argparse.Namespace, encoder: Encoder, defaults: Defaults) -> Flags:
    """Return `args`, with the value in `defaults` for each flag that was not passed."""
    defaults = {"image_size": encoder.input_size, "cache": get_cache_directory(args)} | defaults
    values = {name: defaults.get(name) if value is None else value for name, value in vars(args).items()}
    return namedtuple("Flags", list(values))(**values)


def resolve_finetuning_flags(args: argparse.Namespace, pretrained: Pretrained, script_defaults: Defaults) -> Flags:
    """Resolve the flags of finetune_single.py or train_mip.py, and reject any that would be unused."""
    if args.outer_fold is not None and not args.outer_column and args.outer_fold >= FOLDS:
        raise InputError(f"--outer-fold must be in 0..{FOLDS - 1}, not {args.outer_fold}")
    defaults = FINETUNING_DEFAULTS | {"clinical": [], "initialization": "regression" if args.mode == "cl" else "stored"}
    defaults |= script_defaults | {"freeze_stages": select_frozen_stages(args, pretrained.encoder)}
    if args.recipe == "paper":
        defaults |= {"initialization": "random", "keep_epoch": "last"}
    if pretrained.model and (args.initialization or defaults["initialization"]) in ("regression", "stored"):
        defaults["head"] = pretrained.model.options["head"]
    if args.mode == "calibrate":
        defaults |= _get_stored_flags(args, pretrained.model)
    flags = resolve_flags(args, pretrained.encoder, defaults)

    unused_names = [name for name in OPTIMIZER_FLAGS if vars(args).get(name) is not None]
    unused_names += ["keep_epoch"] * (args.keep_epoch not in (None, "best", 0))
    if not flags.epochs and unused_names:
        hint = "" if args.mode == "calibrate" else ", or pass --epochs to train on from the regression"
        raise InputError(f"--mode {args.mode} takes no gradient step; omit --{unused_names[0].replace('_', '-')}{hint}")
    return flags


def _get_stored_flags(args: argparse.Namespace, model: RiskModel | None) -> Defaults:
    """Return the flags of the model that --mode calibrate keeps as it is, and reject other values."""
    if model is None:
        raise InputError(f"--mode calibrate needs a fine-tuned run as --init, not {args.init}")
    script = "train_mip" if isinstance(model, MultiImageModel) else "finetune_single"
    if script != args.script:
        raise InputError(f"--mode calibrate: use {script}.py for the model of --init {args.init}")
    stored = model.options | {"recipe": "default", "initialization": None, "scaling": None, "epochs": 0}
    stored |= {"projection_dim": model.options.get("dim"), "labels": model.labels, "image_size": model.image_size}
    stored["clinical"] = [column["name"] for column in model.clinical_columns]
    for name, value in stored.items():
        if vars(args).get(name) not in (None, value):
            raise InputError(f"--mode calibrate keeps the model of --init as it is; omit --{name.replace('_', '-')}")
    return stored | {"task": model.task or "sip"}


def read_scans(flags: Flags) -> manifest.TaskScans:
    options = manifest.SplitOptions(flags.fold, flags.outer_fold, flags.keep_epoch == "best", flags.outer_column)
    modes = dict(history=flags.script == "train_mip", allow_missing_labels=flags.mode == "calibrate")
    return manifest.read_task(flags.data, flags.task, flags.labels, flags.clinical, options, **modes)


def load_dataset(flags: Flags, pretrained: Pretrained, side: int) -> LabelledDataset:
    """Load the scans that the flags select. Clinical columns are encoded as by a stored model that the run uses."""
    scans = read_scans(flags)
    is_stored = flags.initialization not in ("zero", "random")
    columns = pretrained.model.clinical_columns if pretrained.model and is_stored else []
    if columns and [column["name"] for column in columns] == [column["name"] for column in scans.columns]:
        table = read_table(flags.data, ["path"])
        rows = np.flatnonzero(scans.in_task)
        clinical.check_training_ranges(table, columns, rows, len(set(scans.patient_ids[rows])))
        scans = scans._replace(columns=columns, clinical=clinical.encode_columns(table, columns))
    reader = ImageReader(flags.cache, side, flags.workers, flags.skip_unreadable)
    options = dict(is_calibration=flags.mode == "calibrate", has_censoring_weights=flags.recipe != "paper")
    return load_labelled_dataset(scans, reader, pretrained.record, flags.disjoint_patients, **options)
