"""Do what finetune_single.py and train_mip.py both need before and after their loops."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

import data
from baselines import gmic
from cohort import clinical, manifest
from cohort.manifest import TaskScans
from cohort.splits import FOLDS
from models import Encoder, MultiImageModel, RiskModel
from training import (
    arguments,
    checkpoint,
    classifier,
    datasets,
    features,
    fingerprints,
    heatmaps,
    run_directory,
    training_pass,
)
from training.arguments import Defaults
from training.image_cache import ImageReader, get_cache_side
from training.optim import EarlyStopping
from training.pretrained import Pretrained, print_encoder
from training.run import TrainingRun
from training.shards import ShardLoader
from training.validation import Evaluator
from utils.cli import InputError
from utils.tables import read_table

DEFAULTS = dict(task="sip", initialization="regression", keep_epoch="best", optimizer="adam", weight_decay=1e-5)
DEFAULTS |= dict(head="linear", clinical=[])
PAPER_DEFAULTS = dict(initialization="random", keep_epoch="last")
# The flags that summary.json repeats, none of which can be a path. The second list applies only if epochs ran.
MODEL_SETTINGS = "task mode recipe scaling image_size head clinical pooling projection_dim seed".split()
TRAINING_SETTINGS = "freeze_stages p_drop dropout optimizer lr schedule weight_decay batch_size batching epochs".split()


class Inputs(NamedTuple):
    pretrained: Pretrained
    dataset: datasets.LabelledDataset
    feature_cache: features.FrozenFeatureCache
    has_untrained_layers: bool  # of a new GMIC

    @property
    def encoder(self) -> Encoder:
        return self.pretrained.encoder


def resolve_flags(
    args: argparse.Namespace,
    select_defaults: Callable[[argparse.Namespace, Encoder], Defaults],
    preloaded: Pretrained | None = None,
) -> Pretrained:
    """Load --init, and set each flag that is still None. `select_defaults` gives the script's own defaults."""
    if args.outer_fold is not None and not args.outer_column and args.outer_fold >= FOLDS:
        raise InputError(f"--outer-fold must be in 0..{FOLDS - 1}, not {args.outer_fold}")
    pretrained = arguments.load_init(args, preloaded)
    if args.mode == "calibrate":
        return pretrained
    is_paper, stored_model = args.recipe == "paper", pretrained.model
    args.freeze_stages = arguments.select_frozen_stages(args, pretrained.encoder)
    defaults = DEFAULTS | select_defaults(args, pretrained.encoder) | (PAPER_DEFAULTS if is_paper else {})
    if stored_model and (args.initialization or defaults["initialization"]) == "regression":
        defaults["head"] = stored_model.options["head"]
    arguments.fill_missing_flags(args, defaults)
    return pretrained


def read_scans(args: argparse.Namespace) -> TaskScans:
    options = manifest.SplitOptions(args.fold, args.outer_fold, args.keep_epoch == "best", args.outer_column)
    history, is_calibration = args.script == "train_mip", args.mode == "calibrate"
    return manifest.read_task(args.data, args.task, args.labels, args.clinical, options, history, is_calibration)


def load_inputs(args: argparse.Namespace, pretrained: Pretrained) -> Inputs:
    """Read the task's scans and their images. For a new GMIC, convert the encoder once its labels are known."""
    encoder, stored_model, is_calibration = pretrained.encoder, pretrained.model, args.mode == "calibrate"
    print_encoder(args.init, encoder)
    scans = _apply_stored_encoding(read_scans(args), args, stored_model)
    side, is_new_gmic = get_cache_side(encoder), arguments.is_gmic(args, encoder) and not is_calibration
    if is_new_gmic:
        encoder.input_size = args.image_size or (encoder.input_size if encoder.arch_name == "gmic" else gmic.IMAGE_SIZE)
        _check_gmic_flags(args, encoder.input_size)
        side = max(encoder.input_size, fingerprints.SIDE)
        side = side if args.format_version >= 4 else data.stored_side(encoder.input_size)
    args.image_size = encoder.input_size

    reader = ImageReader(args.cache, side, args.workers, args.skip_unreadable)
    dataset = datasets.load_labelled_dataset(scans, reader, pretrained.record, args.disjoint_patients, is_calibration)
    if args.recipe != "paper" and args.format_version >= 4:
        dataset = dataset.add_censoring_weights()

    has_same_labels = stored_model is not None and stored_model.labels == dataset.scans.labels
    has_untrained_layers = is_new_gmic and not (has_same_labels and encoder.arch_name == "gmic")
    if has_untrained_layers and args.keep_epoch == 0:
        raise InputError("--keep-epoch 0 would keep the untrained attention and saliency layers of GMIC")
    if is_new_gmic:
        encoder = gmic.convert_encoder(encoder, len(dataset.scans.labels), keeps_label_layers=has_same_labels)
        encoder.arch["cache_side"] = side
        pretrained = pretrained._replace(encoder=encoder, digest=checkpoint.compute_encoder_digest(encoder))
    feature_cache = features.FrozenFeatureCache(encoder, pretrained.digest, dataset.images)
    return Inputs(pretrained, dataset, feature_cache, has_untrained_layers)


def _check_gmic_flags(args: argparse.Namespace, image_size: int) -> None:
    if image_size % gmic.STRIDE:
        raise InputError(f"--arch gmic needs an --image-size that is a multiple of 32, not {image_size}")
    if args.mode == "cl" or args.compile:
        raise InputError("--arch gmic supports neither --compile nor --mode cl, which would freeze untrained attention")


def _apply_stored_encoding(scans: TaskScans, args: argparse.Namespace, model: RiskModel | None) -> TaskScans:
    """If the run uses the weights of `model` on the same clinical columns, encode them as that model does."""
    columns = model.clinical_columns if model and args.initialization not in ("zero", "random") else []
    if not columns or [column["name"] for column in columns] != [column["name"] for column in scans.columns]:
        return scans
    table, rows = read_table(args.data, ["path"]), np.flatnonzero(scans.in_task)
    clinical.check_training_ranges(table, columns, rows, len(set(scans.patient_ids[rows])))
    return scans._replace(columns=columns, clinical=clinical.encode_columns(table, columns))


def _get_last_output(args: argparse.Namespace) -> str:
    """Of an inner fold of a nested sweep, only the scores are needed."""
    return "summary.json" if args.outer_fold is not None and args.no_test else "model.pt"


def open_run_directory(args: argparse.Namespace, inputs: Inputs) -> AbstractContextManager[None]:
    dataset = inputs.dataset
    config = vars(args) | {"data_digest": dataset.digest, "init_digest": inputs.pretrained.digest}
    records = dataset.record, dataset.read_errors, dataset.excluded_scans
    return run_directory.open_run_directory(config, *records, _get_last_output(args))


@contextmanager
def start_run(
    args: argparse.Namespace,
    inputs: Inputs,
    model: RiskModel,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    precision: torch.dtype,
) -> Iterator[tuple[TrainingRun, ShardLoader, Evaluator, EarlyStopping]]:
    """Lock the run directory, and resume from its checkpoint or else initialise the classifier."""
    dataset, frozen_features = inputs.dataset, inputs.feature_cache if args.mode == "cl" else None
    model.task, model.clinical_columns = args.task, dataset.scans.columns
    evaluator, early_stopping = Evaluator(model, dataset, frozen_features, precision), EarlyStopping(args.keep_epoch)
    if frozen_features and getattr(model, "skip", None):
        early_stopping.set_min_improvement(val_patient_count=len(set(dataset.scans.patient_ids[dataset.val_rows])))
    loader = ShardLoader(dataset, frozen_features, model.encoder.device, training_pass.has_sync_batchnorm(model))

    with open_run_directory(args, inputs):
        if frozen_features and args.initialization != "regression":
            frozen_features.load_flips(dataset.add_history_rows(dataset.train_rows), precision)
        components = {"optimizer": optimizer, "scaler": scaler, "best": early_stopping}
        run = TrainingRun(args.out, model, model.encoder, components, args.checkpoint_minutes)
        if run.epoch == run.step == 0:
            _run_epoch_zero(args, inputs, run, evaluator, early_stopping)
        with run.handle_signals():
            yield run, loader, evaluator, early_stopping


def _run_epoch_zero(
    args: argparse.Namespace, inputs: Inputs, run: TrainingRun, evaluator: Evaluator, early_stopping: EarlyStopping
) -> None:
    """Initialise the classifier. A fitted one is validated, and competes with the later epochs."""
    model, dataset = evaluator.model, inputs.dataset
    options = classifier.InitializationOptions(
        args.initialization,
        is_frozen=args.mode == "cl",
        sorts_risks=args.recipe != "paper",
        may_be_kept=args.keep_epoch == 0 or (args.keep_epoch == "best" and len(dataset.val_rows) > 0),
        has_untrained_layers=inputs.has_untrained_layers,
    )
    run.initialization, start_state = classifier.initialize_classifier(
        model, dataset, inputs.feature_cache, inputs.pretrained, options
    )
    if (args.initialization == "regression" or dataset.scans.columns) and not inputs.has_untrained_layers:
        val_metrics = evaluator._replace(frozen_features=inputs.feature_cache).compute_val_metrics()
        line = run.initialization["epoch_zero"] = {"epoch": 0, **val_metrics}
        if len(dataset.val_rows):
            run_directory.print_log_line(line)
        early_stopping.update_best_weights(0, line["val_loss"], run.get_trainable_state())
        if 0 in (args.epochs, args.keep_epoch):
            run_directory.write_log(args.out, [line])
    model.load_state_dict(start_state, strict=False)


def finish_run(
    args: argparse.Namespace, inputs: Inputs, run: TrainingRun, evaluator: Evaluator, early_stopping: EarlyStopping
) -> None:
    """Restore the weights of the kept epoch, and write the predictions, the summary and the model."""
    model, dataset = evaluator.model, inputs.dataset
    kept_epoch = early_stopping.restore_best_weights(model, run.epoch)
    if _get_last_output(args) == "model.pt":
        model.average_image = heatmaps.compute_average_image(evaluator, with_map=args.outer_fold is None)
    is_selected = run.epoch > 0 and args.keep_epoch == "best" and len(dataset.val_rows) > 0
    results = run.initialization | {"trained_epochs": run.epoch, "kept_epoch": kept_epoch}
    results["epoch_selection"] = "validation loss" if is_selected else "fixed"
    if not run.epoch and results.get("regression_solved"):
        results["initialization"] = "regression"
    write_results(args, inputs, evaluator, results)


def write_results(args: argparse.Namespace, inputs: Inputs, evaluator: Evaluator, results: dict[str, Any]) -> None:
    model, dataset = evaluator.model, inputs.dataset
    names = MODEL_SETTINGS + (TRAINING_SETTINGS if results["trained_epochs"] else [])
    has_transformer = isinstance(model, MultiImageModel) and model.head.linear.weight[:, : model.options["dim"]].any()
    summary = {
        "script": args.script,
        "settings": {name: vars(args)[name] for name in names if vars(args).get(name) not in (None, [])},
        "encoder_source": inputs.pretrained.source_kind,
        "uses_history": bool(has_transformer),
        "censoring_weights": bool((dataset.weights != 1).any()),
    }
    val_metrics = evaluator.write_predictions(args.out, with_test=not args.no_test)
    summary |= results | dataset.summary | val_metrics
    run_directory.write_results(args.out, model, evaluator.precision, summary, _get_last_output(args))
