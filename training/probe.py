"""Judge pretraining by its features, which its loss says little about: a linear probe, and a check for collapse."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import augment
import metrics
from cohort import manifest
from imaging.cache import CachedImages, ImageReader
from inference import features
from models import Encoder
from training.acceleration import preserve_buffers
from training.dataset import load_images
from utils.cli import InputError
from utils.tables import Table

PROBE_TRAIN_SCANS, PROBE_VAL_SCANS = 2000, 1000
MIN_IMAGES_FOR_COLLAPSE = 2000
FIRST_COLLAPSE_CHECK = 3  # the first epoch after which a collapse is not transient


class LinearProbe(NamedTuple):
    """The first `train_count` scans fit a ridge regression from frozen features to labels, and the rest are scored."""

    images: CachedImages
    y: np.ndarray
    train_count: int

    def compute_auc(self, encoder: Encoder) -> float | None:
        from sklearn.linear_model import Ridge  # slow to import
        from sklearn.preprocessing import StandardScaler

        h = features.encode_cached_images(encoder, self.images, np.arange(len(self.y)))
        if not np.isfinite(h).all():
            return None
        h_train, h_val = np.split(h.astype(np.float64), [self.train_count])
        y_train, y_val = np.split(self.y, [self.train_count])
        scaler = StandardScaler().fit(h_train)
        centred_y = np.ma.masked_invalid(y_train).anom(0).filled(0)  # an unknown label takes the mean
        ridge = Ridge(alpha=10 * self.train_count).fit(scaler.transform(h_train), centred_y)
        scores = ridge.predict(scaler.transform(h_val)).reshape(y_val.shape)
        aucs = metrics.compute_label_aucs(y_val, scores)[metrics.select_common_labels(y_val)]
        return float(aucs.mean()) if len(aucs) else None


@torch.no_grad()
def check_collapse(encoder_q: nn.Sequential, images: CachedImages, trained_image_count: int) -> None:
    """Reject a MoCo network that maps different images to one point, by the total variance of their unit vectors.

    The projection head of any run collapses in its first steps, while the queue is random, so a very short run is
    judged by its encoder alone.
    """
    encoder, head = encoder_q.train()[0], encoder_q[1:]
    assert isinstance(encoder, Encoder)
    pixels = images.read_batch(np.random.default_rng(0).permutation(len(images))[:16]).to(encoder.device)
    with preserve_buffers(encoder_q), torch.compiler.set_stance("force_eager"):
        h = encoder(augment.plain_view(pixels, encoder.input_size))
        feature_variance, head_variance = (F.normalize(x).var(0).sum().item() for x in (h, head(h)))
    if feature_variance < 1e-4 or (head_variance < 0.02 and trained_image_count >= MIN_IMAGES_FOR_COLLAPSE):
        raise InputError(
            f"MoCo collapsed: all images map to one point (variance {min(feature_variance, head_variance):.1g} of 1), "
            "so no model.pt is written. In another --out, use the default flags; or pass --mlp, a --queue-size below "
            "the number of images, --momentum 0.99 and a lower --lr"
        )


def build_probe(manifests: Sequence[tuple[Table, np.ndarray]], reader: ImageReader) -> LinearProbe | None:
    """Sample the masked rows of the first manifest that has labels, a training split and a validation split."""
    for table, mask in manifests:
        task = "mip" if manifest.get_label_names(table, "mip") else "findings"
        labels = manifest.get_label_names(table, task)
        if not labels or "split" not in table:
            continue
        split = manifest.read_split(table)
        paths = table.read_paths()
        rows = np.random.default_rng(0).permutation(np.flatnonzero(mask & manifest.get_task_mask(table, task)))
        train_rows = rows[split[rows] == "train"][:PROBE_TRAIN_SCANS]
        val_rows = rows[split[rows] == "val"][:PROBE_VAL_SCANS]
        if min(len(train_rows), len(val_rows)) >= 2:
            rows = np.concatenate([train_rows, val_rows])
            images, _, _ = load_images(reader, [paths[i] for i in rows])
            return LinearProbe(images, manifest.read_labels(table, labels, task)[rows], len(train_rows))
    return None
