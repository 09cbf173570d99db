"""Train a single-image model: SIP or ORP (3.2, 4.3), or supervised pretraining on findings (4.1).

python finetune_single.py --data manifest.csv --task sip --mode ft --init runs/moco --out runs/sip
torchrun --nproc-per-node 8 finetune_single.py --data mimic.csv --task findings --out runs/supervised
"""

import argparse
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import augment
from baselines import gmic
from imaging import fingerprints
from imaging.cache import get_cache_side
from inference.features import FeatureCache
from models import SingleImageModel
from pretrained.sources import Pretrained, compute_encoder_digest
from training import acceleration, classifier, config, distributed, optim, regression
from training.run import TrainingRun
from training.run_directory import open_run_directory
from training.validation import Evaluator
from utils import cli, devices
from utils.cli import InputError, Range

DEFAULTS: dict[str, config.Defaults] = {  # 4.3 and 4.1
    "cl": dict(epochs=5, lr=1e-3, batch_size=32, schedule="cosine"),
    "ft": dict(epochs=20, lr=1e-4, batch_size=32, schedule="cosine"),
    "ft-ra": dict(epochs=40, lr=1e-4, batch_size=32, schedule="cosine"),
    "findings": dict(epochs=10, lr=1e-3, batch_size=64, schedule="step", initialization="zero"),
}
FROZEN_STAGES_DEFAULTS = {"ft": dict(epochs=5, lr=3e-4), "ft-ra": dict(lr=3e-4)}  # from docs/results.md


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.build_parser(__doc__)
    config.add_finetuning_arguments(parser, "finetune_single")
    add = parser.add_argument
    add("--task", choices=["sip", "orp", "findings", "mip"], help="mip: each of its scans alone (default: sip)")
    epochs_help = "(default: ft 5 with frozen stages, or 20; ft-ra 40; ft on findings 10; cl 0 from a regression, or 5)"
    add("--epochs", type=Range(int, 1), help=epochs_help)
    add("--lr", type=Range(float, 0), help="(default: 1e-4, or 3e-4 with frozen stages; cl or ft on findings 1e-3)")
    add("--batch-size", type=Range(int, 1), help="over all processes (default: 32; ft on findings 64; GMIC 8)")
    add("--schedule", choices=["cosine", "step"], help="step is /10 each epoch (default: cosine; ft on findings step)")
    return parser.parse_args(argv)


def select_flags(args: argparse.Namespace, pretrained: Pretrained) -> config.Flags:
    encoder = pretrained.encoder
    defaults = DEFAULTS.get(args.mode, DEFAULTS["cl"])
    if config.is_gmic(args, encoder) and args.mode != "calibrate":
        defaults = gmic.select_defaults(encoder, args.task)
        if args.mode == "cl" or args.compile or args.keep_epoch == 0 or (args.image_size or 0) % gmic.STRIDE:
            raise InputError(gmic.REQUIREMENTS)
    elif args.task == "findings" and args.mode == "ft":
        defaults = DEFAULTS["findings"]
    elif args.mode == "cl" and (args.initialization or args.recipe) in ("regression", "default"):
        defaults = defaults | {"epochs": 0}
    elif args.mode in FROZEN_STAGES_DEFAULTS and config.select_frozen_stages(args, encoder):
        defaults = defaults | FROZEN_STAGES_DEFAULTS[args.mode]
    return config.resolve_finetuning_flags(args, pretrained, defaults)


@distributed.handle_torch_errors
def main(argv: Sequence[str] | None = None, preloaded: Pretrained | None = None) -> None:
    args = parse_args(argv)
    device, precision = devices.configure_device(args.device, args.precision)
    if distributed.is_launched_by_torchrun():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        distributed.init_control_group()
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    pretrained = config.load_init(args, preloaded)
    flags = select_flags(args, pretrained)
    is_paper = flags.recipe == "paper"

    # The task's scans.
    encoder = pretrained.encoder
    is_gmic = config.is_gmic(args, encoder) and flags.mode != "calibrate"
    side = max(flags.image_size, fingerprints.SIDE) if is_gmic else get_cache_side(encoder)
    dataset = config.load_dataset(flags, pretrained, side)
    train = dataset.scans.select_rows(dataset.train_rows)
    step_count = math.ceil(len(dataset.train_rows) / flags.batch_size)

    # A linear classifier appended to the pretrained encoder, and what is frozen.
    if is_gmic:
        has_same_labels = pretrained.model is not None and pretrained.model.labels == train.labels
        encoder = gmic.convert_encoder(encoder, len(train.labels), has_same_labels, flags.image_size, side)
        pretrained = pretrained._replace(digest=compute_encoder_digest(encoder))
    model = SingleImageModel(encoder, train.labels, flags.head, train.clinical.shape[1])
    if is_calibration := flags.mode == "calibrate":
        model = pretrained.model  # type: ignore[assignment]
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    is_frozen = flags.mode in ("cl", "calibrate")
    if not is_frozen and distributed.needs_sync_batchnorm(model, flags.batch_size, device, flags.compile):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    encoder.freeze_stages(4 if is_frozen else flags.freeze_stages)
    frozen_features = FeatureCache(encoder, pretrained.digest, dataset.images) if is_frozen else None
    evaluator = Evaluator(model, dataset, frozen_features)
    stopping = optim.EarlyStopping(flags.keep_epoch, max_epochs_without_improvement=10)
    optimizer = optim.build_optimizer(model, flags.optimizer, flags.lr, flags.weight_decay)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
    components = {"optimizer": optimizer, "scaler": scaler, "best": stopping}
    run = TrainingRun(flags.out, model, encoder, components, dataset.record.checksum, flags.checkpoint_minutes)
    run_config = flags._asdict() | pretrained.compute_digests() | {"data_digest": dataset.digest}

    with open_run_directory(run_config, dataset.record, dataset.tables), run:
        # The fits that take no gradient step.
        if is_calibration:
            start = regression.fit_calibration(evaluator)
        else:
            start = classifier.initialize_classifier(model, train, flags.initialization, pretrained.model, not is_paper)
        if not is_calibration and not run.resume(dataset.is_label_kept):
            if flags.initialization == "regression":
                regression.fit_classifier(evaluator, True, dataset.has_pretraining_overlap(pretrained.record))
            elif start["initialization"] == "zero":  # the base rates under censoring, and any clinical weights
                regression.fit_classifier(evaluator, with_features=False)
            if is_frozen and flags.epochs and flags.initialization == "regression":  # the solution is epoch 0
                stopping.update_best_weights(0, evaluator.compute_val_metrics()["val_loss"], run.get_trainable_state())

        train_features = None if is_paper else frozen_features  # the paper augments a frozen encoder's input too
        if not is_frozen:
            batch_sizes = {len(batch) for batch in np.array_split(dataset.train_rows, step_count * world_size)}
            acceleration.accelerate_features(encoder, batch_sizes, precision, flags.compile)
        network = gmic.TrainingModel(model) if is_gmic else model
        ddp = DistributedDataParallel(network, **distributed.get_ddp_options(device)) if world_size > 1 else network

        while run.epoch < flags.epochs and not stopping.should_stop_training(run.epoch):
            model.train()
            order = np.random.default_rng([flags.seed, run.epoch]).permutation(dataset.train_rows)
            batches = np.array_split(order, step_count)
            shards = [np.array_split(batch, world_size) for batch in batches[run.step :]]
            run.begin_epoch(step_count)
            for x, clinical, y, weights in dataset.iterate_shards(shards, rank, device, train_features):
                devices.seed_generators(flags.seed, run.epoch, rank, run.step)
                optim.set_lr(optimizer, flags.lr, run.epoch + run.step / step_count, flags.epochs, flags.schedule)
                if not train_features:
                    x = augment.finetune_view(x, flags.image_size, flags.mode == "ft-ra", encoder.equalised)
                with devices.autocast(device, precision):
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

        kept_epoch = stopping.restore_best_weights(model, run.epoch)
        start["encoder_source"] = pretrained.source_kind
        evaluator.write_results(run_config, precision, run.epoch, kept_epoch, start)


if __name__ == "__main__":
    main()
