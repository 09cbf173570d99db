"""Train a single-image model: SIP or ORP (3.2, 4.3), or supervised pretraining on findings (4.1).

python finetune_single.py --data manifest.csv --task sip --mode ft --init runs/moco --out runs/sip
torchrun --nproc-per-node 8 finetune_single.py --data mimic.csv --task findings --out runs/supervised
"""

import argparse
import math
import os
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import augment
from baselines import gmic
from models import Encoder, SingleImageModel
from training import arguments, calibration, features, finetuning, optim, runtime, stages, training_pass
from training.pretrained import Pretrained
from utils import cli
from utils.cli import Range

DEFAULTS: dict[str, arguments.Defaults] = {  # 4.3 and 4.1
    "cl": dict(epochs=5, lr=1e-3, batch_size=32, schedule="cosine"),
    "ft": dict(epochs=20, lr=1e-4, batch_size=32, schedule="cosine"),
    "ft-ra": dict(epochs=40, lr=1e-4, batch_size=32, schedule="cosine"),
    "findings": dict(epochs=10, lr=1e-3, batch_size=64, schedule="step", initialization="zero"),
}
FROZEN_STAGES_LR = 3e-4


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.build_parser(__doc__)
    arguments.add_finetuning_arguments(parser, "finetune_single")
    add = parser.add_argument
    add("--task", choices=["sip", "orp", "findings", "mip"], help="mip: each of its scans alone (default: sip)")
    add("--epochs", type=Range(int, 1), help="(default: ft 20, ft-ra 40, ft on findings 10; cl 5 if given --lr, or 0)")
    add("--lr", type=Range(float, 0), help="(default: 1e-4, or 3e-4 with frozen stages; cl or ft on findings 1e-3)")
    add("--batch-size", type=Range(int, 1), help="over all processes (default: 32; ft on findings 64; GMIC 8)")
    add("--schedule", choices=["cosine", "step"], help="step is /10 each epoch (default: cosine; ft on findings step)")
    return parser.parse_args(argv)


def select_defaults(args: argparse.Namespace, encoder: Encoder) -> arguments.Defaults:
    if arguments.is_gmic(args, encoder):
        return gmic.select_defaults(is_stored=encoder.arch_name == "gmic" and args.task != "findings")
    if args.task == "findings" and args.mode == "ft":
        return DEFAULTS["findings"]
    is_solved = args.mode == "cl" and (args.initialization or args.recipe) in ("regression", "default")
    if is_solved and not arguments.list_optimizer_flags(args):
        return DEFAULTS["cl"] | {"epochs": 0}
    return DEFAULTS[args.mode] | ({"lr": FROZEN_STAGES_LR} if args.freeze_stages else {})


@runtime.handle_errors
def main(argv: Sequence[str] | None = None, preloaded: Pretrained | None = None) -> None:
    args = parse_args(argv)
    device, precision = runtime.configure_device(args.device, args.precision)
    if "WORLD_SIZE" in os.environ:  # started by torchrun
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        runtime.init_control_group()
    rank, world_size = runtime.get_rank(), runtime.get_world_size()
    arguments.inherit_recorded_flags(args)
    pretrained = finetuning.resolve_flags(args, select_defaults, preloaded)
    if args.mode == "calibrate":
        return calibration.calibrate_model(args, pretrained, device, precision)

    # The task's scans, and a linear classifier appended to the pretrained encoder.
    inputs = finetuning.load_inputs(args, pretrained)
    encoder, dataset = inputs.encoder, inputs.dataset
    model = SingleImageModel(encoder, dataset.scans.labels, args.head, dataset.scans.clinical.shape[1]).to(device)
    if is_frozen := args.mode == "cl":  # the encoder and its BatchNorm statistics stay fixed
        encoder.requires_grad_(False)
    elif runtime.needs_sync_batchnorm(model, args.batch_size, device, args.compile):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    stages.freeze_stages(encoder, args.freeze_stages)
    optimizer = optim.build_optimizer(model, args.optimizer, args.lr, args.weight_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
    step_count = math.ceil(len(dataset.train_rows) / args.batch_size)

    with finetuning.start_run(args, inputs, model, optimizer, scaler, precision) as (run, loader, evaluator, stopping):
        if not is_frozen:
            local_batch_size = math.ceil(len(dataset.train_rows) / step_count / world_size)
            training_pass.install_pass(encoder, args.freeze_stages, local_batch_size, precision, args.compile)
        network = gmic.TrainingModel(model) if encoder.arch_name == "gmic" else model
        ddp = DistributedDataParallel(network, **runtime.get_ddp_options(device)) if world_size > 1 else network

        while run.epoch < args.epochs and not stopping.should_stop_training(run.epoch):
            model.train()
            order = np.random.default_rng([args.seed, run.epoch]).permutation(dataset.train_rows)
            batches = np.array_split(order, step_count)
            shards = [np.array_split(batch, world_size) for batch in batches[run.step :]]
            run.begin_epoch(step_count)
            for x, clinical, y, weights in loader.iterate_shards(shards, rank):
                runtime.seed_generators(args.seed, run.epoch, rank, run.step)
                optim.set_lr(optimizer, args.lr, run.epoch + run.step / step_count, args.epochs, args.schedule)
                if is_frozen:  # x has the features of each view, so each image is encoded only once
                    x = features.sample_view(x)
                else:
                    x = augment.finetune_view(x, args.image_size, args.mode == "ft-ra", encoder.equalised)
                with runtime.autocast(device, precision):
                    logits = ddp(x, clinical)
                # DDP averages over ranks, which makes this the mean over all known labels of the batch.
                known_count = dataset.count_known_labels(batches[run.step]) / world_size
                loss = network.compute_loss(logits, y, known_count, weights)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                run.record_step(len(batches[run.step]), loss)
                if run.is_checkpoint_due:
                    run.save_checkpoint()

            val_metrics = evaluator.compute_val_metrics()
            run.end_epoch(**val_metrics)
            stopping.update_best_weights(run.epoch, val_metrics["val_loss"], run.get_trainable_state())
            run.save_checkpoint()

        finetuning.finish_run(args, inputs, run, evaluator, stopping)


if __name__ == "__main__":
    main()
