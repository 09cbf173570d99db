"""What the two fine-tuning scripts share: their flags, a manifest as a cohort, validation and final files."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import augment
import data
import metrics
from cohort import manifest as manifests
from cohort.manifest import scan_ids
from models import HEADS, Encoder
from plumbing.cli import InputError, number
from plumbing.tables import Table, read_table, snake
from training import frozen, leaks, machine, scoring, weights
from training.run_folder import Run
from training.weights import RiskModel, digest, encoder_digest


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the manifest")
    machine.add_flags(parser)
    add("--mode", choices=["cl", "ft", "ft-ra"], default="ft", help="4.3: cl freezes the encoder; ra augments more")
    add("--optimizer", choices=["adam", "sgd"], default="adam", help="SGD has momentum 0.9")
    add("--weight-decay", type=number(float, 0), default=1e-5, help="L2 penalty")
    add("--labels", nargs="+", metavar="COLUMN", help="your own label columns (default: the task's)")
    add("--head", choices=HEADS, default="linear", help="hazard is ours: risk never falls as the window grows")
    add("--clinical", nargs="+", default=[], metavar="COLUMN", help="ours: values known at the scan, such as age")
    add("--fold", choices=[*"01234", "none"], help="the fold to validate on, or none (default: the val split)")
    add("--no-test", action="store_true", help="leave the test split unscored, as while choosing settings")


def choose_labels(table: Table, task: str, args: argparse.Namespace) -> list[str]:
    names = list(dict.fromkeys(args.labels or manifests.label_names(table, task)))
    if not names or not len(table):
        raise InputError(f"{args.data}: no {task} labels; make them with prepare.py, or name yours with --labels")
    if args.head == "hazard" and not all(re.fullmatch(r".+_(\d+h|ever)", name) for name in names):
        raise InputError("--head hazard needs labels that name their window, such as icu_24h or any_ever")
    manifests.check_clinical(table, args.clinical, names)
    return names


class Batch(NamedTuple):
    x: Tensor  # pixels, or a frozen encoder's features for the four flips
    history: tuple[Tensor, ...]  # `index` and `t` for a multi-image model
    clinical: Tensor | None
    y: Tensor
    weight: float  # turns this rank's summed loss into its part of the mean over all ranks' known labels
    scans: int  # over all ranks


class Cohort:
    """The scans that a task needs from a manifest. `train`, `val` and `test` are positions among them."""

    def __init__(self, args: argparse.Namespace, task: str, device: torch.device, history: bool = False) -> None:
        self.args, self.device = args, device
        self.frozen: frozen.FrozenFeatures | None = None

        # Read and check every column, before any slow work.
        table = read_table(args.data, ["path", "patient_id", "split", *(["hours"] if history else [])])
        names = choose_labels(table, task, args)
        ids, patients, paths = scan_ids(table), table.ids("patient_id"), table.paths()
        y, clinical = manifests.read_labels(table, names, task), manifests.read_clinical(table, args.clinical)
        hours = table.numbers("hours", required=True) if history else None
        role = manifests.roles(table, args.fold, y)
        role[machine.on_main(lambda: leaks.already_seen(args.init, paths, patients, role == "test"))] = ""
        if task in table:
            role[table.flags(task) != 1] = ""  # at most, history for other scans
        self._require_labels(y[role == "train"], task)

        # Keep the task's scans and their histories, where the film can be read.
        rows = np.flatnonzero(role != "")
        rows = rows if hours is None else data.Sequences(patients, hours).members(rows)
        self.images = machine.cache_images([paths[i] for i in rows], args)
        self.skipped = list(self.images.problems.values())
        rows = rows[self.images.drop_unreadable()]
        role, y, self.clinical = role[rows], y[rows], clinical[rows]
        self.ids = {"scan_id": [ids[i] for i in rows], "patient_id": [patients[i] for i in rows]}
        self.sequences = None if hours is None else data.Sequences(self.ids["patient_id"], hours[rows])

        # Keep the labels that can be learnt: an untrained output would still look like a risk.
        known = self._require_labels(y[role == "train"], task)
        self.labels, self.y = np.array(names)[known].tolist(), y[:, known]
        if not known.all():
            machine.say(f"Not trained, since no training scan has them: {', '.join(np.array(names)[~known])}")

        self.train = np.flatnonzero((role == "train") & ~np.isnan(self.y).all(1))
        self.val, self.test = np.flatnonzero(role == "val"), np.flatnonzero(role == "test")
        self.all_folds = np.flatnonzero((role == "train") | (role == "val"))
        if (empty := np.isnan(self.clinical[self.train]).all(0)).any():
            raise InputError(f"--clinical {args.clinical[empty.argmax()]}: no training scan has a value; leave it out")
        times = self.sequences and self.sequences.ms
        self.digest = digest(self.ids, self.labels, role, self.y, self.clinical, times, self.images.checksums)
        machine.say(f"{len(self.train):,} training, {len(self.val):,} validation and {len(self.test):,} test scans")

    def _require_labels(self, y: np.ndarray, task: str) -> np.ndarray:
        if not (known := ~np.isnan(y).all(0)).any():
            raise InputError(f"{self.args.data}: no {task} scan in the training split has a known label")
        return known

    def _members(self, rows: np.ndarray) -> np.ndarray:
        return self.sequences.members(rows) if self.sequences else rows

    def open_run(self, script: str, encoder: Encoder) -> Run:
        digests = {"data": self.digest, "init": encoder_digest(encoder)}
        return Run(script, self.args, self.device, digests, self.skipped, labelled=self.images.keys[self.train])

    def ready(self, model: RiskModel) -> None:
        """Fit the head's starting point to the training split, and put the model on its device."""
        model.head.start_from(torch.from_numpy(self.y[self.train]), torch.from_numpy(self.clinical[self.train]))
        model.encoder.precision = machine.choose_precision(self.args.precision, self.device)
        model.to(self.device)
        if self.args.mode == "cl":
            encoder, rows = model.encoder.requires_grad_(False), self._members(self.all_folds)
            self.frozen = frozen.FrozenFeatures(encoder, self.images, rows, self.args.image_size)

    def shuffled_batches(self, rng: np.random.Generator) -> list[list[np.ndarray]]:
        """An epoch: for each step, each rank's scans. Steps are evened out, so that the last is not tiny."""
        steps = np.array_split(rng.permutation(self.train), -(-len(self.train) // self.args.batch_size))
        return [np.array_split(step, machine.world()) for step in steps]

    def load(self, step: Sequence[np.ndarray]) -> Batch:
        """This rank's part of a step. A rank with no part still joins in, with a weight of zero."""
        everyone, own = np.concatenate(step), step[machine.rank() % len(step)]
        idle = machine.rank() >= len(step) or not len(own)
        rows = everyone[:1] if idle else own
        scans, *history = self.sequences.batch(rows) if self.sequences else (rows,)
        pin = self.device.type == "cuda"
        x = torch.from_numpy(self.frozen[scans]) if self.frozen else self.images.batch(scans, pin)
        tensors = [x, torch.from_numpy(self.clinical[rows]), torch.from_numpy(self.y[rows]), *history]
        x, clinical, y, *history = (tensor.to(self.device, non_blocking=True) for tensor in tensors)
        weight = 0.0 if idle else machine.world() / int((~np.isnan(self.y[everyone])).sum())
        return Batch(x, tuple(history), clinical if self.args.clinical else None, y, weight, len(everyone))

    def view(self, x: Tensor) -> Tensor:
        """One random augmentation of each scan in a batch."""
        if self.frozen:
            return frozen.random_flip(x)
        return augment.finetune_view(x, self.args.image_size, random_affine=self.args.mode == "ft-ra")

    def score(self, model: RiskModel, rows: np.ndarray) -> np.ndarray:
        """Risks for the scans, each scored on exactly one rank and gathered on all."""
        machine.share_buffers(model)
        parts = [np.empty((0, len(self.labels)))]
        for block in scoring.chunks(np.array_split(rows, machine.world())[machine.rank()], 16384):
            scans = self._members(block)
            if self.frozen and self.frozen.holds(scans):
                h = self.frozen[scans][:, 0]
            else:
                h = scoring.encode(model.encoder, self.images, scans, self.args.image_size)[:, 0]
            parts.append(scoring.Scorer(model, scans, h, self.sequences, self.clinical).risks(block))
        return np.concatenate(machine.gather(np.concatenate(parts)))

    def validate(self, model: RiskModel, run: Run) -> dict[str, Any]:
        """The AUC of each label that has both classes in the validation split, and their mean."""
        scores = self.score(model, self.val)
        run.require_finite(bool(np.isfinite(scores).all()))
        aucs = metrics.label_aucs(self.y[self.val], scores)
        defined = {snake(name): auc for name, auc in zip(self.labels, aucs.tolist(), strict=True) if not np.isnan(auc)}
        return {"val_auc": sum(defined.values()) / len(defined) if defined else None, "val_aucs": defined}

    def finish(self, model: RiskModel, run: Run, kind: str, options: dict[str, Any]) -> None:
        """Write val.csv, test.csv and, last, model.pt: the weights after the final epoch."""
        scoring.set_precision(model, model.encoder.precision)
        truth = dict(zip(self.labels, self.y.T, strict=True))
        for name, rows in ({"val": self.val} if self.args.no_test else {"val": self.val, "test": self.test}).items():
            scores = self.score(model, rows)
            run.require_finite(bool(np.isfinite(scores).all()))
            file = run.folder / f"{name}.csv"
            machine.on_main(partial(scoring.write_predictions, file, self.ids, rows, self.labels, scores, truth))
        size, clinical = self.args.image_size, self.args.clinical
        machine.on_main(lambda: weights.save_model(run.folder, model, kind, size, options, clinical))
        machine.say(f"Wrote {run.folder / 'model.pt'}")
