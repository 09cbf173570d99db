"""Score the held-out scans of a training run."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import metrics
from cohort.predictions import write_predictions
from models import LinearHead, RiskModel
from training import features, runtime
from training.datasets import LabelledDataset
from training.inference import FeatureClassifier, get_output_precision
from utils.tables import to_snake_case

BLOCK_SIZE = 16384  # scans whose features are in memory at once


class Evaluator(NamedTuple):
    model: RiskModel
    dataset: LabelledDataset
    frozen_features: features.FrozenFeatureCache | None
    precision: torch.dtype

    def compute_features(self, rows: np.ndarray, precision: torch.dtype) -> np.ndarray:
        if self.frozen_features:
            return self.frozen_features.get_features(rows)
        return features.encode_cached_images(self.model.encoder, self.dataset.images, rows, precision)

    def compute_logits(self, rows: np.ndarray, precision: torch.dtype) -> Tensor:
        dataset, image_rows = self.dataset, self.dataset.add_history_rows(rows)
        h = self.compute_features(image_rows, precision)
        return FeatureClassifier(self.model, image_rows, h, dataset.sequences, dataset.scans.clinical).compute_logits(
            rows
        )

    def _score_rows(self, rows: np.ndarray, precision: torch.dtype) -> tuple[np.ndarray, float]:
        """Return the risks and the summed loss on all ranks. Each scan is scored on exactly one rank."""
        head, dataset = self.model.head, self.dataset
        runtime.broadcast_buffers(self.model)
        shard = np.array_split(rows, runtime.get_world_size())[runtime.get_rank()]
        risks, loss = [np.empty((0, len(self.model.labels)))], 0.0
        for start in range(0, len(shard), BLOCK_SIZE):
            block = shard[start : start + BLOCK_SIZE]
            logits = self.compute_logits(block, precision)
            log_odds = head.compute_log_odds(logits)
            risks.append(log_odds.sigmoid().cpu().numpy())
            y, weights = (torch.from_numpy(values[block]).to(logits) for values in (dataset.scans.y, dataset.weights))
            is_calibrated = head.calibration_intercept.any()  # the logits alone then do not give the risks
            losses = LinearHead.compute_losses(head, log_odds, y) if is_calibrated else head.compute_losses(logits, y)
            loss += (weights * losses).sum().item()
        all_risks, all_losses = zip(*runtime.gather_objects((np.concatenate(risks), loss)), strict=True)
        runtime.exit_unless_finite(bool(np.isfinite(sum(all_losses))))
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
        return self._summarize_validation(*self._score_rows(self.dataset.val_rows, self.precision))

    def write_predictions(self, directory: Path, with_test: bool) -> dict[str, Any]:
        """Write val.csv and, `with_test`, test.csv. Return the validation metrics."""
        precision = get_output_precision(self.model, self.precision)
        val_risks, val_loss = self._score_rows(self.dataset.val_rows, precision)
        self._write_risks(directory / "val.csv", self.dataset.val_rows, val_risks)
        if with_test:
            test_risks, _ = self._score_rows(self.dataset.test_rows, precision)
            self._write_risks(directory / "test.csv", self.dataset.test_rows, test_risks)
        return self._summarize_validation(val_risks, val_loss)

    def _write_risks(self, file: Path, rows: np.ndarray, risks: np.ndarray) -> None:
        scans = self.dataset.scans.select_rows(rows)
        ids = {"scan_id": scans.scan_ids.tolist(), "patient_id": scans.patient_ids.tolist()}
        ground_truth = dict(zip(scans.labels, scans.y.T, strict=True))
        runtime.run_on_rank_zero(lambda: write_predictions(file, ids, scans.labels, risks, ground_truth))
