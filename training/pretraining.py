"""The images that MoCo may see, and a cheap probe of what it has learnt from them."""

import argparse
import functools
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import data
import metrics
from cohort import manifest as manifests
from models import Encoder
from plumbing.cli import InputError
from plumbing.tables import Table, read_table
from training import machine, scoring

PROBE_SCANS = {"train": 2000, "val": 1000}


class Probe(NamedTuple):
    """Ridge regression from frozen features to a manifest's labels. MoCo's own loss is a poor guide."""

    images: data.CachedImages
    y: np.ndarray
    train: np.ndarray

    def auc(self, encoder: Encoder, image_size: int) -> float | None:
        h = torch.from_numpy(scoring.encode(encoder, self.images, np.arange(len(self.y)), image_size)[:, 0]).double()
        h = (h - h[self.train].mean(0)) / (h[self.train].std(0) + 1e-6)
        if not h.isfinite().all():
            return None
        x, y = h[self.train], torch.from_numpy(self.y[self.train]).double()
        penalty = len(x) * torch.eye(x.shape[1])
        w = torch.linalg.solve(x.T @ x + penalty, x.T @ (y - y.nanmean(0)).nan_to_num(0))
        aucs = metrics.label_aucs(self.y[~self.train], (h[~self.train] @ w).numpy())
        return None if np.isnan(aucs).all() else float(np.nanmean(aucs))


class _Source(NamedTuple):
    paths: list[str]
    patients: list[str]
    split: np.ndarray
    table: Table | None = None


def _read(source: Path) -> _Source:
    if source.is_dir():
        paths, passed_over = data.find_images(source.resolve())
        machine.say(f"{source}: {len(paths):,} images; {passed_over:,} other files passed over")
        return _Source(paths, paths, np.full(len(paths), "train"))
    table = read_table(source, ["path"])
    split = manifests.read_split(table) if "split" in table else np.full(len(table), "train")
    return _Source(table.paths(), table["patient_id" if "patient_id" in table else "path"], split, table)


def _usable_rows(sources: list[_Source]) -> list[list[int]]:
    """Without test patients: also those whose film is in the test split of another of the manifests."""
    folder = functools.cache(os.path.realpath)
    files = [[(folder(head), name) for head, name in map(os.path.split, source.paths)] for source in sources]
    tested = [set(itertools.compress(own, source.split == "test")) for source, own in zip(sources, files, strict=True)]
    rows = []
    for n, (source, own) in enumerate(zip(sources, files, strict=True)):
        elsewhere = set().union(*tested[:n], *tested[n + 1 :])
        scans = zip(source.patients, own, source.split == "test", strict=True)
        barred = {patient for patient, file, test in scans if test or file in elsewhere}
        rows.append([i for i, patient in enumerate(source.patients) if patient not in barred])
    return rows


def load(args: argparse.Namespace) -> tuple[data.CachedImages, list[str], Probe | None]:
    """The images of every --data source, those left out as unreadable, and a probe on the first with labels."""
    sources = [_read(source) for source in args.data]
    usable = list(zip(sources, _usable_rows(sources), strict=True))
    paths = list(dict.fromkeys(source.paths[i] for source, rows in usable for i in rows))
    if not paths:
        raise InputError("--data has no images outside its test split")
    images = machine.cache_images(paths, args)
    skipped = list(images.problems.values())
    images.drop_unreadable()
    probes = (_probe(source, rows, set(images.paths), args) for source, rows in usable if args.probe_every)
    return images, skipped, next(filter(None, probes), None)


def _probe(source: _Source, rows: list[int], readable: set[str], args: argparse.Namespace) -> Probe | None:
    if source.table is None:
        return None
    task = "sip" if manifests.label_names(source.table, "sip") else "findings"
    if not (names := manifests.label_names(source.table, task)):
        return None
    eligible = np.array([i for i in rows if source.paths[i] in readable], int)
    if task == "sip" and "mip" in source.table:
        eligible = eligible[source.table.flags("mip")[eligible] == 1]
    eligible = np.random.default_rng(0).permutation(eligible)
    train, val = (eligible[source.split[eligible] == name][:most] for name, most in PROBE_SCANS.items())
    if min(len(train), len(val)) < 2:
        return None
    chosen = np.concatenate([train, val])
    y = manifests.read_labels(source.table, names, task)[chosen]
    return Probe(machine.cache_images([source.paths[i] for i in chosen], args), y, np.arange(len(chosen)) < len(train))
