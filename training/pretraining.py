"""Do what moco_pretrain.py needs before and after its loop."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from models import Encoder, MoCo, RiskModel
from training import arguments, checkpoint, probe, run_directory, runtime
from training.fingerprints import get_cached_fingerprints
from training.image_cache import CachedImages, ImageReader, get_cache_side
from training.pretrained import Pretrained, print_encoder
from training.run import TrainingRun
from training.unlabelled_dataset import load_unlabelled_dataset
from utils.cli import InputError

FIRST_COLLAPSE_CHECK = 3  # the first epoch after which a collapse is not transient


class Inputs(NamedTuple):
    pretrained: Pretrained
    images: CachedImages
    read_errors: list[str]
    linear_probe: probe.LinearProbe | None

    @property
    def encoder(self) -> Encoder:
        return self.pretrained.encoder


def load_inputs(args: argparse.Namespace) -> Inputs:
    """Load --init and the images of --data."""
    arguments.inherit_recorded_flags(args)
    pretrained = arguments.load_init(args)
    encoder = pretrained.encoder
    encoder.equalised, args.image_size = True, encoder.input_size  # Appendix A normalises every histogram
    print_encoder(args.init, encoder)
    reader = ImageReader(args.cache, get_cache_side(encoder), args.workers, args.skip_unreadable)
    dataset = load_unlabelled_dataset(args.data, reader)
    linear_probe = probe.build_probe(dataset.manifests, reader) if args.probe_every != 0 else None
    return Inputs(pretrained, dataset.images, dataset.read_errors, linear_probe)


def compute_local_batch_size(batch_size: int, image_count: int) -> int:
    """Every rank takes an equal shard of a batch, since ranks exchange their keys."""
    world_size = runtime.get_world_size()
    local_batch_size = min(batch_size, image_count) // world_size
    batch_size = local_batch_size * world_size
    if local_batch_size < 2 or batch_size < 4:
        raise InputError(f"MoCo needs batches of {max(4, 2 * world_size)} images or more; see --data and --batch-size")
    runtime.print_on_rank_zero(f"{image_count:,} images, in {image_count // batch_size:,} steps of {batch_size}")
    return local_batch_size


@contextmanager
def start_run(
    args: argparse.Namespace,
    inputs: Inputs,
    model: MoCo,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
) -> Iterator[TrainingRun]:
    """Lock the run directory, and resume from its checkpoint."""
    digests = {
        "data_digest": checkpoint.compute_digest(inputs.images.checksums),
        "init_digest": inputs.pretrained.digest,
    }
    record = inputs.pretrained.record.add_fingerprints(get_cached_fingerprints(inputs.images), labelled=False)
    with run_directory.open_run_directory(vars(args) | digests, record, inputs.read_errors, excluded_scans=[]):
        components = {"optimizer": optimizer, "scaler": scaler}
        run = TrainingRun(args.out, model, inputs.encoder, components, args.checkpoint_minutes)
        with run.handle_signals():
            yield run


def validate_epoch(
    args: argparse.Namespace, inputs: Inputs, model: MoCo, epoch: int, precision: torch.dtype
) -> dict[str, float | None]:
    """Reject a collapsed network after `epoch`, counted from 1, and return the probe's AUC if that is due."""
    images, linear_probe, is_last = inputs.images, inputs.linear_probe, epoch == args.epochs
    if epoch >= FIRST_COLLAPSE_CHECK or is_last:
        runtime.run_on_rank_zero(lambda: probe.check_collapse(model.encoder_q, images, epoch * len(images)))
    if not linear_probe or (epoch % args.probe_every and not is_last):
        return {}
    return {"probe_auc": runtime.run_on_rank_zero(lambda: linear_probe.compute_auc(inputs.encoder, precision))}


def finish_run(args: argparse.Namespace, inputs: Inputs, precision: torch.dtype) -> None:
    record = inputs.pretrained.record
    is_supervised = record.is_incomplete or len(record.labelled) + len(record.file_keys) > 0  # through its --init
    model = RiskModel(inputs.encoder, labels=[], **{"is_supervised": True} if is_supervised else {})
    run_directory.write_results(args.out, model, precision, {"scans": {"train": len(inputs.images)}})
