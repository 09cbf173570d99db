"""Train the multi-image model (3.3, 4.5): each scan with the patient's scans of the 360 hours before it.

python train_mip.py --data manifest.csv --init runs/moco --out runs/mip
torchrun --nproc-per-node 2 train_mip.py --data manifest.csv --init runs/moco --out runs/mip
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
from models import Encoder, MultiImageModel
from training import arguments, calibration, features, finetuning, optim, runtime, stages, training_pass
from training.pretrained import Pretrained
from utils import cli
from utils.cli import Range

DEFAULTS = {
    "paper": dict(epochs=50, lr=1e-3, pooling="sum", batching="sequences"),  # 3.3 and 4.5
    "ft": dict(epochs=50, lr=1e-4, pooling="last", batching="runs"),
    "cl": dict(epochs=10, lr=3e-4, pooling="last", batching="sequences"),
}
SHARED_DEFAULTS = dict(batch_size=32, p_drop=0.1, projection_dim=64, dropout=0.5)  # 4.5
RUN_LENGTHS = {"sequences": 1, "runs": 6, "patients": 1000}  # consecutive sequences of a patient that stay together


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.build_parser(__doc__)
    arguments.add_finetuning_arguments(parser, "train_mip")
    parser.set_defaults(task="mip")
    add = parser.add_argument
    add("--epochs", type=Range(int, 1), help="length of the schedule (default: 50; cl 10, or 2 with --fold none)")
    add("--lr", type=Range(float, 0), help="the paper searches 1e-3..1e-1 (default: 1e-4; cl 3e-4)")
    add("--batch-size", type=Range(int, 1), help="sequences, over all processes (default: 32)")
    add("--p-drop", type=Range(float, 0, 1), help="DropImage; the paper searches 0..0.5 (default: 0.1)")
    add("--projection-dim", type=Range(int, 2), help="the transformer's width; the paper's are 16..128 (default: 64)")
    add("--pooling", choices=["sum", "last"], help="of the transformer's outputs; 4.5 tries both (default: last)")
    add("--dropout", type=Range(float, 0, 0.99), help="in the transformer and on the CPE (default: 0.5)")
    add("--batching", choices=RUN_LENGTHS, help="what is shuffled (default: runs, which share images; cl: sequences)")
    args = parser.parse_args(argv)
    if args.projection_dim and args.projection_dim % 2:
        parser.error(f"--projection-dim must be even, not {args.projection_dim}: the transformer has two heads")
    return args


def select_defaults(args: argparse.Namespace, _: Encoder) -> arguments.Defaults:
    name = "paper" if args.recipe == "paper" else "cl" if args.mode == "cl" else "ft"
    has_no_stopping_rule = args.fold == "none" and args.keep_epoch in (None, "best")
    return SHARED_DEFAULTS | DEFAULTS[name] | ({"epochs": 2} if name == "cl" and has_no_stopping_rule else {})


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

    # The cohort's sequences, and the model of Figure 3 on the pretrained encoder.
    inputs = finetuning.load_inputs(args, pretrained)
    encoder, dataset, scans = inputs.encoder, inputs.dataset, inputs.dataset.scans
    assert dataset.sequences is not None
    options = dict(dim=args.projection_dim, p_drop=args.p_drop, pooling=args.pooling, dropout=args.dropout)
    options["skip_connection"] = args.initialization == "regression"
    model = MultiImageModel(encoder, scans.labels, args.head, scans.clinical.shape[1], **options).to(device)
    if is_frozen := args.mode == "cl":  # the encoder, its BatchNorm statistics and the solved regression stay fixed
        for module in filter(None, [encoder, model.skip]):
            module.requires_grad_(False)
    elif runtime.needs_sync_batchnorm(model, args.batch_size, device, args.compile):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    stages.freeze_stages(encoder, args.freeze_stages)
    optimizer = optim.build_optimizer(model, args.optimizer, args.lr, args.weight_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
    step_count = math.ceil(len(dataset.train_rows) / args.batch_size)

    with finetuning.start_run(args, inputs, model, optimizer, scaler, precision) as (run, loader, evaluator, stopping):
        if not is_frozen:
            local_batch_size = math.ceil(args.batch_size / world_size)
            training_pass.install_pass(
                encoder, args.freeze_stages, local_batch_size, precision, args.compile, is_mip=True
            )
        ddp = DistributedDataParallel(model, **runtime.get_ddp_options(device)) if world_size > 1 else model

        while run.epoch < args.epochs and not stopping.should_stop_training(run.epoch):
            model.train()
            rng = np.random.default_rng([args.seed, run.epoch])
            order = dataset.sequences.shuffle_runs(dataset.train_rows, RUN_LENGTHS[args.batching], rng)
            batches = np.array_split(order, step_count)
            shards = [np.array_split(batch, world_size) for batch in batches[run.step :]]
            run.begin_epoch(step_count)
            for x, index, t, clinical, y, weights in loader.iterate_shards(shards, rank):
                runtime.seed_generators(args.seed, run.epoch, rank, run.step)
                optim.set_lr(optimizer, args.lr, run.epoch + run.step / step_count, args.epochs)
                if is_frozen:  # x has the features of each view, so each image is encoded only once
                    x = features.sample_view(x)
                else:
                    x = augment.finetune_view(x, args.image_size, args.mode == "ft-ra", encoder.equalised)
                with runtime.autocast(device, precision):
                    logits = ddp(x, index, t, clinical)
                # DDP averages over ranks, which makes this the mean over all known labels of the batch.
                known_count = dataset.count_known_labels(batches[run.step]) / world_size
                loss = model.compute_loss(logits, y, known_count, weights)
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
