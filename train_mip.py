"""Train the multi-image model (3.3, 4.5): each scan with the patient's scans of the 360 hours before it.

python train_mip.py --data manifest.csv --init runs/moco --out runs/mip
torchrun --nproc-per-node 2 train_mip.py --data manifest.csv --init runs/moco --out runs/mip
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
from imaging.cache import get_cache_side
from inference.features import FeatureCache
from models import MultiImageModel
from pretrained.sources import Pretrained
from training import acceleration, classifier, config, distributed, optim, regression
from training.run import TrainingRun
from training.run_directory import open_run_directory
from training.validation import Evaluator
from utils import cli, devices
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
    config.add_finetuning_arguments(parser, "train_mip")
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


def select_flags(args: argparse.Namespace, pretrained: Pretrained) -> config.Flags:
    name = "paper" if args.recipe == "paper" else "cl" if args.mode == "cl" else "ft"
    has_no_stopping_rule = args.fold == "none" and args.keep_epoch in (None, "best")
    defaults = SHARED_DEFAULTS | DEFAULTS[name] | ({"epochs": 2} if name == "cl" and has_no_stopping_rule else {})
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

    # The cohort's sequences.
    encoder = pretrained.encoder
    dataset = config.load_dataset(flags, pretrained, get_cache_side(encoder))
    train = dataset.scans.select_rows(dataset.train_rows)
    step_count = math.ceil(len(dataset.train_rows) / flags.batch_size)
    assert dataset.sequences is not None

    # The model of Figure 3 on the pretrained encoder, and what is frozen.
    options = dict(dim=flags.projection_dim, p_drop=flags.p_drop, pooling=flags.pooling, dropout=flags.dropout)
    options["skip_connection"] = not is_paper or flags.initialization == "regression"  # where a regression is stored
    model = MultiImageModel(encoder, train.labels, flags.head, train.clinical.shape[1], **options)
    if is_calibration := flags.mode == "calibrate":
        model = pretrained.model  # type: ignore[assignment]
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    is_frozen = flags.mode in ("cl", "calibrate")
    is_synchronized = not is_frozen and distributed.needs_sync_batchnorm(model, flags.batch_size, device, flags.compile)
    if is_synchronized:
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    encoder.freeze_stages(4 if is_frozen else flags.freeze_stages)
    if is_frozen and model.skip:  # the transformer learns a residual
        model.skip.requires_grad_(False)
    frozen_features = FeatureCache(encoder, pretrained.digest, dataset.images) if is_frozen else None
    evaluator = Evaluator(model, dataset, frozen_features)
    stopping = optim.EarlyStopping(flags.keep_epoch, max_epochs_without_improvement=10)
    if is_frozen and flags.initialization == "regression":  # its residual overfits soon, and can gain by chance
        val_patient_count = max(1, len(set(dataset.scans.patient_ids[dataset.val_rows])))
        stopping = optim.EarlyStopping(flags.keep_epoch, 2, min_gain=0.3 / math.sqrt(val_patient_count))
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
            if is_frozen and model.skip and not model.uses_history:
                h = torch.from_numpy(evaluator.compute_features(dataset.train_rows)).to(device)
                mean, std = regression.compute_feature_statistics(h)
                model.standardize.load_state_dict({"mean": mean, "std": std})
            if flags.initialization == "regression":
                regression.fit_classifier(evaluator, True, dataset.has_pretraining_overlap(pretrained.record))
            elif start["initialization"] == "zero":  # the base rates under censoring, and any clinical weights
                regression.fit_classifier(evaluator, with_features=False)
            if is_frozen and flags.epochs and flags.initialization == "regression":  # the solution is epoch 0
                stopping.update_best_weights(0, evaluator.compute_val_metrics()["val_loss"], run.get_trainable_state())

        train_features = None if is_paper else frozen_features  # the paper augments a frozen encoder's input too
        local_batch_size = math.ceil(flags.batch_size / world_size)
        max_images = acceleration.select_max_images(encoder, local_batch_size, flags.freeze_stages, precision)
        if not is_frozen:
            acceleration.accelerate_features(encoder, (), precision, flags.compile)
        ddp = DistributedDataParallel(model, **distributed.get_ddp_options(device)) if world_size > 1 else model

        while run.epoch < flags.epochs and not stopping.should_stop_training(run.epoch):
            model.train()
            rng = np.random.default_rng([flags.seed, run.epoch])
            order = dataset.sequences.shuffle_runs(dataset.train_rows, RUN_LENGTHS[flags.batching], rng)
            batches = np.array_split(order, step_count)
            shards = [np.array_split(batch, world_size) for batch in batches[run.step :]]
            run.begin_epoch(step_count)
            loader = dataset.iterate_shards(shards, rank, device, train_features, is_synchronized)
            for x, index, t, clinical, y, weights in loader:
                devices.seed_generators(flags.seed, run.epoch, rank, run.step)
                optim.set_lr(optimizer, flags.lr, run.epoch + run.step / step_count, flags.epochs)
                if not train_features:
                    x = augment.finetune_view(x, flags.image_size, flags.mode == "ft-ra", encoder.equalised)
                with devices.autocast(device, precision):
                    h = x if train_features else acceleration.encode_in_parts(encoder, x, max_images)
                    logits = ddp(h, index, t, clinical)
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

        kept_epoch = stopping.restore_best_weights(model, run.epoch)
        start["encoder_source"] = pretrained.source_kind
        evaluator.write_results(run_config, precision, run.epoch, kept_epoch, start)


if __name__ == "__main__":
    main()
