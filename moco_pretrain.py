"""Pretrain the encoder with momentum contrast (3.1, 4.1). No labels are needed; test patients are excluded.

python moco_pretrain.py --data manifest.csv --init imagenet --out runs/moco
torchrun --nproc-per-node 8 moco_pretrain.py --recipe paper --data mimic.csv chexpert.csv --out runs/moco
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import augment
from models import Encoder, MoCo
from training import arguments, optim, pretraining, runtime, stages, training_pass
from utils import cli
from utils.cli import Range

SHARED_DEFAULTS = dict(weight_decay=1e-4, feature_dim=128, probe_every=5, freeze_stages=0)
PAPER_DEFAULTS = dict(epochs=200, lr=0.1, queue_size=65536, momentum=0.999, temperature=0.07, mlp=False, min_area=0.2)
SMALL_DEFAULTS = dict(epochs=12, lr=0.01, queue_size=1024, momentum=0.99, temperature=0.15, mlp=True, min_area=0.5)
FROZEN_STAGES_LR = 0.03


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.build_parser(f"{__doc__}\nThe first of two defaults is for fewer than 65,536 images.")
    add = parser.add_argument
    add("--data", type=Path, nargs="+", required=True, help="manifests, or directories of images")
    arguments.add_training_arguments(parser, "moco_pretrain")
    add("--epochs", type=Range(int, 1), help="passes over the images (default: 12 or 200)")
    add("--batch-size", type=Range(int, 2), help="over all processes (default: 64, or 128 a GPU and 32 a CPU process)")
    add("--lr", type=Range(float, 0), help="of SGD, with cosine decay (default: 0.01, but 0.03 if frozen; or 0.1)")
    add("--weight-decay", type=Range(float, 0), help="L2 penalty (default: 1e-4)")
    add("--feature-dim", type=Range(int, 1), help="width of r_q and r_k; the paper searches 64..256 (default: 128)")
    add("--queue-size", type=Range(int, 1), help="K (default: half the images but at most 1,024; or 65,536)")
    add("--momentum", type=Range(float, 0, 1), help="of the key encoder (default: 0.99 or 0.999)")
    add("--temperature", type=Range(float, 1e-4), help="tau (default: 0.15 or 0.07)")
    add("--mlp", action="store_true", default=None, help="a two-layer head with BatchNorm (default: on or off)")
    add("--min-area", type=Range(float, augment.MIN_AREA, 1), help="of a crop (default: 0.5 or 0.2)")
    add("--probe-every", type=Range(int, 0), help="epochs between probe AUCs, given labels; 0 for none (default: 5)")
    return parser.parse_args(argv)


def select_defaults(
    args: argparse.Namespace, encoder: Encoder, image_count: int, device: torch.device, world_size: int
) -> arguments.Defaults:
    """The paper's settings collapse on a data set that cannot fill their queue."""
    if args.recipe == "paper" or image_count >= PAPER_DEFAULTS["queue_size"]:
        return SHARED_DEFAULTS | PAPER_DEFAULTS | {"batch_size": world_size * (128 if device.type == "cuda" else 32)}
    defaults = SHARED_DEFAULTS | SMALL_DEFAULTS | {"batch_size": max(64, 8 * world_size)}
    defaults["queue_size"] = max(1, min(SMALL_DEFAULTS["queue_size"], image_count // 2))
    defaults["freeze_stages"] = arguments.select_frozen_stages(args, encoder)
    return defaults | ({"lr": FROZEN_STAGES_LR} if defaults["freeze_stages"] else {})


@runtime.handle_errors
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    device, precision = runtime.configure_device(args.device, args.precision)
    if "WORLD_SIZE" in os.environ:  # started by torchrun
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        runtime.init_control_group()
    rank, world_size = runtime.get_rank(), runtime.get_world_size()

    # The unlabelled images, and the two networks and the queue of Figure 2.
    inputs = pretraining.load_inputs(args)
    encoder, images = inputs.encoder, inputs.images
    arguments.fill_missing_flags(args, select_defaults(args, encoder, len(images), device, world_size))
    local_batch_size = pretraining.compute_local_batch_size(args.batch_size, len(images))
    step_count = len(images) // (local_batch_size * world_size)
    crop_probability = 0.5 if args.recipe == "paper" else 1  # Appendix A
    stages.freeze_stages(encoder, args.freeze_stages)
    model = MoCo(encoder, args.feature_dim, args.queue_size, args.momentum, args.temperature, args.mlp).to(device)
    optimizer = optim.build_optimizer(model, "sgd", args.lr, args.weight_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)

    def load_shard(batch: np.ndarray) -> list[Tensor]:
        ids = np.split(batch, world_size)[rank]
        return runtime.move_to_device([images.read_batch(ids, pin_memory=device.type == "cuda"), ids], device)

    with pretraining.start_run(args, inputs, model, optimizer, scaler) as run:
        training_pass.install_moco_passes(model, args.freeze_stages, local_batch_size, precision, args.compile)
        ddp = DistributedDataParallel(model, **runtime.get_ddp_options(device)) if world_size > 1 else model

        while run.epoch < args.epochs:
            model.train()
            order = np.random.default_rng([args.seed, run.epoch]).permutation(len(images))
            batches = np.split(order[: step_count * local_batch_size * world_size], step_count)
            run.begin_epoch(step_count)
            for x, ids in runtime.prefetch_batches(load_shard, batches[run.step :], device):
                runtime.seed_generators(args.seed, run.epoch, rank, run.step)
                optim.set_lr(optimizer, args.lr, run.epoch + run.step / step_count, args.epochs)
                x_q = augment.moco_view(x, args.image_size, args.min_area, crop_probability)
                x_k = augment.moco_view(x, args.image_size, args.min_area, crop_probability)
                with runtime.autocast(device, precision):
                    loss, top1 = ddp(x_q, x_k, ids)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                run.record_step(local_batch_size * world_size, loss, top1)
                if run.is_checkpoint_due:
                    run.save_checkpoint()

            probe_metrics = pretraining.validate_epoch(args, inputs, model, run.epoch + 1, precision)
            run.end_epoch(top1=run.mean_accuracy, chance=1 / (1 + args.queue_size), **probe_metrics)
            run.save_checkpoint()

        pretraining.finish_run(args, inputs, precision)


if __name__ == "__main__":
    main()
