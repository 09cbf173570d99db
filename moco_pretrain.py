"""Pretrain the encoder with momentum contrast (3.1, 4.1). No labels are needed; test patients are excluded.

python moco_pretrain.py --data manifest.csv --init imagenet --out runs/moco
torchrun --nproc-per-node 8 moco_pretrain.py --recipe paper --data mimic.csv chexpert.csv --out runs/moco
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import augment
from imaging.cache import ImageReader, get_cache_side
from imaging.fingerprints import get_cached_fingerprints
from models import Encoder, MoCo, RiskModel
from training import acceleration, config, distributed, optim, probe, run_directory
from training.dataset import load_unlabelled_dataset
from training.run import TrainingRun
from utils import cli, devices
from utils.cli import InputError, Range
from utils.files import compute_digest

SHARED_DEFAULTS = dict(weight_decay=1e-4, feature_dim=128, probe_every=5, freeze_stages=0)
PAPER_DEFAULTS = dict(epochs=200, lr=0.1, queue_size=65536, momentum=0.999, temperature=0.07, mlp=False, min_area=0.2)
SMALL_DEFAULTS = dict(epochs=12, lr=0.01, queue_size=1024, momentum=0.99, temperature=0.15, mlp=True, min_area=0.5)
FROZEN_STAGES_LR = 0.03


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.build_parser(f"{__doc__}\nThe first of two defaults is for fewer than 65,536 images.")
    add = parser.add_argument
    add("--data", type=Path, nargs="+", required=True, help="manifests, or directories of images")
    config.add_training_arguments(parser, "moco_pretrain")
    add("--epochs", type=Range(int, 1), help="passes over the images (default: 12 or 200)")
    add("--batch-size", type=Range(int, 2), help="over all processes (default: 64, or 128 a GPU and 32 a CPU process)")
    add("--lr", type=Range(float, 0), help="of SGD, with cosine decay (default: 0.01, but 0.03 if frozen; or 0.1)")
    add("--weight-decay", type=Range(float, 0), help="L2 penalty (default: 1e-4)")
    add("--feature-dim", type=Range(int, 1), help="width of r_q and r_k; the paper searches 64..256 (default: 128)")
    add("--queue-size", type=Range(int, 1), help="K (default: half the images but at most 1,024; or 65,536)")
    add("--momentum", type=Range(float, 0, 1), help="of the key encoder (default: 0.99 or 0.999)")
    add("--temperature", type=Range(float, 1e-4), help="tau (default: 0.15 or 0.07)")
    add("--mlp", action=argparse.BooleanOptionalAction, help="a two-layer head with BatchNorm (default: on or off)")
    add("--min-area", type=Range(float, augment.MIN_AREA, 1), help="of a crop (default: 0.5 or 0.2)")
    add("--probe-every", type=Range(int, 0), help="epochs between probe AUCs, given labels; 0 for none (default: 5)")
    return parser.parse_args(argv)


def select_defaults(
    args: argparse.Namespace, encoder: Encoder, image_count: int, device: torch.device, world_size: int
) -> config.Defaults:
    """The paper's settings collapse on a data set that cannot fill their queue."""
    if args.recipe == "paper" or image_count >= PAPER_DEFAULTS["queue_size"]:
        return SHARED_DEFAULTS | PAPER_DEFAULTS | {"batch_size": world_size * (128 if device.type == "cuda" else 32)}
    defaults = SHARED_DEFAULTS | SMALL_DEFAULTS | {"batch_size": max(64, 8 * world_size)}
    defaults["queue_size"] = max(1, min(SMALL_DEFAULTS["queue_size"], image_count // 2))
    defaults["freeze_stages"] = config.select_frozen_stages(args, encoder)
    return defaults | ({"lr": FROZEN_STAGES_LR} if defaults["freeze_stages"] else {})


@distributed.handle_torch_errors
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device, precision = devices.configure_device(args.device, args.precision)
    if distributed.is_launched_by_torchrun():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        distributed.init_control_group()
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    pretrained = config.load_init(args)

    # The unlabelled images. Every rank takes an equal shard of a batch, since ranks exchange their keys.
    encoder = pretrained.encoder
    reader = ImageReader(config.get_cache_directory(args), get_cache_side(encoder), args.workers, args.skip_unreadable)
    images, tables, manifests = load_unlabelled_dataset(args.data, reader)
    flags = config.resolve_flags(args, encoder, select_defaults(args, encoder, len(images), device, world_size))
    linear_probe = probe.build_probe(manifests, reader) if flags.probe_every else None
    local_batch_size = min(flags.batch_size, len(images)) // world_size
    batch_size = local_batch_size * world_size
    if local_batch_size < 2 or batch_size < 4:
        raise InputError(f"MoCo needs batches of {max(4, 2 * world_size)} images or more; see --data and --batch-size")
    step_count = len(images) // batch_size
    print(f"{len(images):,} images, in {step_count:,} steps of {batch_size}")
    crop_probability = 0.5 if flags.recipe == "paper" else 1  # Appendix A

    def load_shard(batch: np.ndarray) -> list[Tensor]:
        ids = np.split(batch, world_size)[rank]
        return devices.move_to_device([images.read_batch(ids, pin_memory=device.type == "cuda"), ids], device)

    # The two networks and the queue of Figure 2.
    encoder.freeze_stages(flags.freeze_stages)
    model = MoCo(encoder, flags.feature_dim, flags.queue_size, flags.momentum, flags.temperature, flags.mlp)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = optim.build_optimizer(model, "sgd", flags.lr, flags.weight_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
    record = pretrained.record.add_fingerprints(get_cached_fingerprints(images), labelled=False)
    components = {"optimizer": optimizer, "scaler": scaler}
    run = TrainingRun(flags.out, model, encoder, components, record.checksum, flags.checkpoint_minutes)
    run_config = flags._asdict() | pretrained.compute_digests() | {"data_digest": compute_digest(images.checksums)}

    with run_directory.open_run_directory(run_config, record, tables), run:
        run.resume()
        torch.backends.cudnn.benchmark = True  # every step has the same shapes
        key_batch_sizes = {len(part) for part in model.split_keys(torch.arange(local_batch_size))}
        acceleration.accelerate_features(encoder, [local_batch_size], precision, flags.compile)
        acceleration.accelerate_features(cast(Encoder, model.encoder_k[0]), key_batch_sizes, precision, flags.compile)
        ddp = DistributedDataParallel(model, **distributed.get_ddp_options(device)) if world_size > 1 else model

        while run.epoch < flags.epochs:
            model.train()
            order = np.random.default_rng([flags.seed, run.epoch]).permutation(len(images))
            batches = np.split(order[: step_count * batch_size], step_count)
            run.begin_epoch(step_count)
            for x, ids in devices.prefetch_batches(load_shard, batches[run.step :], device):
                devices.seed_generators(flags.seed, run.epoch, rank, run.step)
                optim.set_lr(optimizer, flags.lr, run.epoch + run.step / step_count, flags.epochs)
                x_q = augment.moco_view(x, flags.image_size, flags.min_area, crop_probability)
                x_k = augment.moco_view(x, flags.image_size, flags.min_area, crop_probability)
                with devices.autocast(device, precision):
                    loss, top1 = ddp(x_q, x_k, ids)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                run.record_step(batch_size, loss, top1)
                if run.is_checkpoint_due:
                    run.save_checkpoint()

            epoch = run.epoch + 1
            metrics: dict[str, float | None] = {"top1": run.mean_accuracy, "chance": 1 / (1 + flags.queue_size)}
            if epoch >= min(probe.FIRST_COLLAPSE_CHECK, flags.epochs):
                distributed.run_on_rank_zero(probe.check_collapse, model.encoder_q, images, epoch * len(images))
            if linear_probe and (epoch % flags.probe_every == 0 or epoch == flags.epochs):
                metrics["probe_auc"] = distributed.run_on_rank_zero(linear_probe.compute_auc, encoder)
            run.end_epoch(**metrics)
            run.save_checkpoint()

        result = RiskModel(encoder, labels=[], **{"is_supervised": True} if record.is_supervised else {})
        summary = {"scans": {"train": len(images)}}
        run_directory.write_results(flags.out, result, record, precision, summary, with_model=True)
        print(f"Wrote {flags.out / 'model.pt'}. It kept epoch {run.epoch}, the last.")


if __name__ == "__main__":
    main()
