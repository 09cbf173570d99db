"""Fit a slope and an intercept to the log odds of each label of a stored model, for --mode calibrate."""

import argparse

import numpy as np
import torch

import metrics
from models import MultiImageModel, RiskModel
from training import arguments, finetuning, run_directory, runtime
from training.pretrained import Pretrained
from training.validation import Evaluator
from utils.cli import InputError

MIN_PATIENTS_FOR_SLOPE = 20  # in each class


def calibrate_model(
    args: argparse.Namespace, pretrained: Pretrained, device: torch.device, precision: torch.dtype
) -> None:
    model = resolve_flags(args, pretrained)
    inputs = finetuning.load_inputs(args, pretrained)
    with finetuning.open_run_directory(args, inputs):
        evaluator = Evaluator(model.to(device), inputs.dataset, inputs.feature_cache, precision)
        _fit_labels(evaluator)
        line = {"epoch": 0, **evaluator.compute_val_metrics()}
        run_directory.print_log_line(line)
        run_directory.write_log(args.out, [line])
        results = dict(initialization="calibration", regression_solved=False, stored_labels=model.labels)
        results |= dict(stored_classifier_note=None, trained_epochs=0, kept_epoch=0, epoch_selection="fixed")
        finetuning.write_results(args, inputs, evaluator, results)


def resolve_flags(args: argparse.Namespace, pretrained: Pretrained) -> RiskModel:
    """Return the model of --init, and take its labels and inputs. Reject a flag that would change or train it."""
    model = pretrained.model
    if model is None:
        raise InputError(f"--mode calibrate needs a fine-tuned run as --init, not {args.init}")
    script = "train_mip" if isinstance(model, MultiImageModel) else "finetune_single"
    if script != args.script:
        raise InputError(f"--mode calibrate: use {script}.py for the model of --init {args.init}")
    stored = model.options | {
        "projection_dim": model.options.get("dim"),
        "labels": model.labels,
        "clinical": [column["name"] for column in model.clinical_columns],
        "image_size": model.image_size,
        "recipe": "default",
        "initialization": None,
        "scaling": None,
    }
    changed = [name for name, value in stored.items() if getattr(args, name, None) not in (None, value)]
    if (unused := changed + arguments.list_optimizer_flags(args)) and not (args.out / "model.pt").exists():
        raise InputError(f"--mode calibrate keeps the model of --init as it is; omit --{unused[0].replace('_', '-')}")
    arguments.fill_missing_flags(args, stored | {"task": model.task or "sip", "keep_epoch": "best"})
    return model


@torch.no_grad()
def _fit_labels(evaluator: Evaluator) -> None:
    head, rows = evaluator.model.head, evaluator.dataset.train_rows
    train = evaluator.dataset.scans.select_rows(rows)
    log_odds = head.compute_probabilities(evaluator.compute_logits(rows, torch.float32)).logit(1e-16).cpu().numpy()
    for i, label in enumerate(train.labels):
        is_known = ~np.isnan(train.y[:, i])
        if not is_known.any():
            runtime.print_on_rank_zero(f"{label:>28}  unchanged: no training scan has this label")
            continue
        weights = train.compute_censoring_weights(i, log_odds[:, i])
        y, patients = train.y[is_known, i], train.patient_ids[is_known]
        has_slope = all(len(set(patients[y == value])) >= MIN_PATIENTS_FOR_SLOPE for value in (0, 1))
        slope, intercept = metrics.fit_recalibration(log_odds[is_known, i], y, weights[is_known], has_slope)
        head.calibration_slope[i], head.calibration_intercept[i] = slope, intercept
        runtime.print_on_rank_zero(f"{label:>28}  slope {slope:.2f}  intercept {intercept:+.2f}")
