"""Score the held-out scans of a fine-tuning run, in fp32, and write its results."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import metrics
from cohort.predictions import write_predictions
from inference import heatmaps
from inference.features import FeatureCache, encode_cached_images
from inference.scoring import FeatureClassifier
from models import LinearHead, MultiImageModel, RiskModel
from training import distributed, run_directory
from training.dataset import LabelledDataset
from training.run import write_log
from utils.tables import to_snake_case

# The flags that summary.json repeats, none of which can be a path. The second list applies only if epochs ran.
MODEL_SETTINGS = "task mode recipe scaling image_size head clinical pooling projection_dim seed".split()
TRAINING_SETTINGS = "freeze_stages p_drop dropout optimizer lr schedule weight_decay batch_size batching epochs".split()


class Evaluator(NamedTuple):
    model: RiskModel
    dataset: LabelledDataset
    frozen_features: FeatureCache | None  # None if the encoder trains

    def compute_features(self, rows: np.ndarray) -> np.ndarray:
        if self.frozen_features:
            return self.frozen_features.read_features(rows)
        return encode_cached_images(self.model.encoder, self.dataset.images, rows)

    def compute_logits(self, rows: np.ndarray) -> Tensor:
        image_rows = self.dataset.add_history_rows(rows)
        inputs = self.compute_features(image_rows), self.dataset.sequences, self.dataset.scans.clinical
        return FeatureClassifier(self.model, image_rows, *inputs).compute_logits(rows)

    def _score_rows(self, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the risks and the summed loss on all ranks. Each scan is scored on exactly one rank."""
        model, dataset = self.model, self.dataset
        distributed.broadcast_buffers(model)
        shard = np.array_split(rows, distributed.get_world_size())[distributed.get_rank()]
        logits = self.compute_logits(shard)
        risks = model.head.compute_risks(logits).cpu().numpy()
        y, weights = (torch.from_numpy(values[shard]).to(logits) for values in (dataset.scans.y, dataset.weights))
        if model.head.calibration_intercept.any():  # the logits alone then do not give the risks
            loss = (weights * LinearHead.compute_losses(model.head, model.head.compute_log_odds(logits), y)).sum()
        else:
            loss = model.compute_loss(logits, y, 1, weights)
        all_risks, all_losses = zip(*distributed.gather_objects((risks, loss.item())), strict=True)
        distributed.exit_unless_finite(bool(np.isfinite(sum(all_losses))))
        return np.concatenate(all_risks), sum(all_losses)

    def _summarize_validation(self, risks: np.ndarray, loss: float) -> dict[str, Any]:
        rows = self.dataset.val_rows
        aucs = metrics.compute_label_aucs(self.dataset.scans.y[rows], risks).tolist()
        labels = map(to_snake_case, self.model.labels)
        defined_aucs = {label: auc for label, auc in zip(labels, aucs, strict=True) if not np.isnan(auc)}
        known_count = self.dataset.count_known_labels(rows)
        return {
            "val_loss": loss / known_count if known_count else None,
            "val_auc": sum(defined_aucs.values()) / len(defined_aucs) if defined_aucs else None,
            "val_aucs": defined_aucs,
        }

    def compute_val_metrics(self) -> dict[str, Any]:
        """Return the validation loss, the AUC of each label that has both classes there, and their mean."""
        return self._summarize_validation(*self._score_rows(self.dataset.val_rows))

    def _write_predictions(self, file: Path, rows: np.ndarray) -> tuple[np.ndarray, float]:
        risks, loss = self._score_rows(rows)
        scans = self.dataset.scans.select_rows(rows)
        ids = {"scan_id": scans.scan_ids.tolist(), "patient_id": scans.patient_ids.tolist()}
        ground_truth = dict(zip(scans.labels, scans.y.T, strict=True)) | scans.follow_up
        distributed.run_on_rank_zero(lambda: write_predictions(file, ids, scans.labels, risks, ground_truth))
        return risks, loss

    def write_results(
        self, config: dict[str, Any], precision: torch.dtype, trained_epochs: int, kept_epoch: int, start: dict
    ) -> None:
        """Write the predictions, the summary and the model. `config` is that of config.json."""
        model, dataset = self.model, self.dataset
        directory = config["out"]
        val_metrics = self._summarize_validation(*self._write_predictions(directory / "val.csv", dataset.val_rows))
        if not config["no_test"]:
            self._write_predictions(directory / "test.csv", dataset.test_rows)
        with_model = not run_directory.is_inner_fold(config)
        if with_model and not trained_epochs:
            write_log(directory, [{"epoch": 0, **val_metrics}])

        names = MODEL_SETTINGS + (TRAINING_SETTINGS if trained_epochs else [])
        is_selected = trained_epochs and config["keep_epoch"] == "best" and len(dataset.val_rows)
        summary = {
            "script": config["script"],
            "settings": {name: config[name] for name in names if config.get(name) not in (None, [])},
            "uses_history": isinstance(model, MultiImageModel) and model.uses_history,
            "trained_epochs": trained_epochs,
            "kept_epoch": kept_epoch,
            "epoch_selection": "validation loss" if is_selected else "fixed",
        }
        model.task = config["task"]
        if with_model and config["mode"] != "calibrate":
            inputs = model.encoder, dataset.images, dataset.train_rows, self.frozen_features
            model.average_image = heatmaps.compute_average_image(*inputs, with_map=config["outer_fold"] is None)
        summary |= start | dataset.summary | val_metrics
        run_directory.write_results(directory, model, dataset.record, precision, summary, with_model)

        message = f"Wrote {directory / ('model.pt' if with_model else 'summary.json')}. It kept epoch {kept_epoch}"
        message += f" of {trained_epochs}." if trained_epochs else ", and took no gradient step."
        if isinstance(model, MultiImageModel):
            unused_note = " It does not use the history: the transformer is unused."
            message += " It uses the history." if model.uses_history else unused_note
        print(message)
