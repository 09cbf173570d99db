"""Load one rank's shard of each fine-tuning batch onto its device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from training import runtime
from training.datasets import LabelledDataset
from training.features import FrozenFeatureCache


class ShardLoader(NamedTuple):
    dataset: LabelledDataset
    frozen_features: FrozenFeatureCache | None  # if given, features are loaded in place of images
    device: torch.device
    has_equal_image_counts: bool  # under SyncBatchNorm, all ranks must encode a batch in as many parts

    def iterate_shards(self, batches: Sequence[Sequence[np.ndarray]], rank: int) -> Iterator[list[Tensor]]:
        """Yield the images, for MIP `index` and `t`, the clinical values, the labels and their weights.

        Each of `batches` has the rows of every rank's shard.
        """
        return runtime.prefetch_batches(lambda shards: self._load_shard(shards, rank), batches, self.device)

    def _load_shard(self, shards: Sequence[np.ndarray], rank: int) -> list[Tensor]:
        # A rank with an empty shard must still take part in the step, so it gets one scan with unknown labels.
        dataset, is_empty = self.dataset, not len(shards[rank])
        shards = [shard if len(shard) else dataset.train_rows[:1] for shard in shards]
        rows = image_rows = shards[rank]
        y = np.full_like(dataset.scans.y[rows], np.nan) if is_empty else dataset.scans.y[rows]
        history: list[Tensor] = []
        if dataset.sequences:
            image_rows, *history = dataset.sequences.batch(rows)
            if self.has_equal_image_counts:
                image_rows = np.resize(image_rows, max(len(dataset.add_history_rows(shard)) for shard in shards))
        if self.frozen_features:
            x: Tensor | np.ndarray = self.frozen_features.get_views(image_rows)
        else:
            x = dataset.images.read_batch(image_rows, pin_memory=self.device.type == "cuda")
        return runtime.move_to_device(
            [x, *history, dataset.scans.clinical[rows], y, dataset.weights[rows]], self.device
        )
