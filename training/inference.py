"""Score scans from precomputed features."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
from models import MultiImageModel, RiskModel
from training import runtime


def get_output_precision(model: RiskModel, precision: torch.dtype) -> torch.dtype:
    """Return the precision for written risks. MIP compares similar images, which magnifies rounding errors."""
    return torch.float32 if isinstance(model, MultiImageModel) else precision


class FeatureClassifier(NamedTuple):
    """The model gets precomputed features, so its encoder does not run. Rows index `sequences` and `clinical`."""

    model: RiskModel
    feature_rows: np.ndarray  # sorted
    features: np.ndarray  # [feature_rows, width]
    sequences: data.Sequences | None
    clinical: np.ndarray

    def _build_inputs(self, rows: np.ndarray) -> tuple[np.ndarray, list[Tensor]]:
        """Return the rows of the images involved, and the model's arguments, which begin with their features."""
        image_rows, history = rows, list[Tensor]()
        if self.sequences and isinstance(self.model, MultiImageModel):
            image_rows, *history = self.sequences.batch(rows)
        h = self.features[np.searchsorted(self.feature_rows, image_rows)]
        return image_rows, runtime.move_to_device([h, *history, self.clinical[rows]], self.model.encoder.device)

    @torch.no_grad()
    def compute_logits(self, rows: np.ndarray) -> Tensor:
        """Return the logits [rows, labels], in float64."""
        self.model.eval()
        batch_size = 64 if self.sequences else 1024
        logits = [torch.empty(0, len(self.model.labels), device=self.model.encoder.device)]
        for start in range(0, len(rows), batch_size):
            _, inputs = self._build_inputs(rows[start : start + batch_size])
            logits.append(self.model(*inputs))
        return torch.cat(logits).double()

    def compute_risks(self, rows: np.ndarray) -> np.ndarray:
        parts = self.compute_logits(rows).split(4096)  # sorting takes memory quadratic in the label count
        return torch.cat([self.model.head.compute_risks(part) for part in parts]).cpu().numpy()

    def explain_log_odds(self, row: int, label: str, reference: Tensor) -> tuple[Tensor, float]:
        """Return the gradient of the log odds of `label` at `row` with respect to that scan's features.

        Also return by how much the log odds exceed those of the same scan with the `reference` features.
        """
        image_rows, (h, *other_inputs) = self._build_inputs(np.array([row]))
        position, label_index = int(np.searchsorted(image_rows, row)), self.model.labels.index(label)
        reference_h = h.clone()
        reference_h[position] = reference
        log_odds, reference_log_odds = (
            self.model.head.compute_log_odds(self.model.eval()(features, *other_inputs).double())[0, label_index]
            for features in (h.requires_grad_(), reference_h)
        )
        [gradient] = torch.autograd.grad(log_odds, h)
        return gradient[position], (log_odds - reference_log_odds).item()
