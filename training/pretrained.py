"""Load the weights that --init names, with the input scaling that they expect. No file's code is run."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchvision

import models
from baselines.hub import HubNetwork
from models import Encoder, RiskModel
from training import checkpoint, downloads, external, hub, leakage, run_config, runtime
from training.leakage import TrainingRecord
from training.scaling import SCALING_HINT, apply_scaling, describe_scaling
from utils.cli import InputError

DEFAULT_ARCH = "densenet121"
CHEXPERT_SCALING = ["128", "64", "equalised"]


class Pretrained(NamedTuple):
    """This is everything that --init gives to a run."""

    encoder: Encoder
    source_kind: str  # scratch, imagenet, chexpert, hub, moco, supervised or file
    model: RiskModel | None = None  # the fine-tuned model that `encoder` is part of
    record: TrainingRecord = TrainingRecord()
    digest: str = ""  # of `encoder` before any training


def parse_arch(name: str) -> str:
    known = torchvision.models.list_models(torchvision.models, include=["densenet*", "*resne*", "convnext*"])
    known.append("gmic")
    if name not in known:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(known)}")
    return name


def load_pretrained(
    source: str,
    arch: str | None = None,
    scaling: Sequence[str] | None = None,
    image_size: int | None = None,
) -> Pretrained:
    """Load `source`. Only `scratch` draws from torch's generator. The `arch` gmic starts from a ResNet-18 or a GMIC."""
    body_arch = "resnet18" if arch == "gmic" else arch
    with torch.random.fork_rng([], enabled=source != "scratch"):
        pretrained, is_scaling_known = _load_source(source, body_arch or DEFAULT_ARCH)
    encoder = pretrained.encoder
    if arch and encoder.arch_name not in (arch, body_arch):
        raise InputError(f"--init {source} holds a {encoder.arch_name}, not a {body_arch}; omit --arch")
    if not is_scaling_known and set(scaling or ()) <= {"equalised"}:
        raise InputError(f"--init {source} does not record how its input was scaled, so pass --scaling: {SCALING_HINT}")
    if scaling:
        apply_scaling(encoder, scaling)
    encoder.input_size = image_size or encoder.input_size
    if isinstance(encoder.features, HubNetwork):
        hub.probe_network(encoder)
    return pretrained._replace(digest=checkpoint.compute_encoder_digest(encoder))


def print_encoder(source: str, encoder: Encoder) -> None:
    description = f"{encoder.arch_name} from {source}. Input scaling: {describe_scaling(encoder)}"
    runtime.print_on_rank_zero(f"Encoder: {description} (see --scaling)")


def _load_source(source: str, arch: str) -> tuple[Pretrained, bool]:
    """Return the weights, and whether the source gave their input scaling."""
    if source == "scratch":
        return Pretrained(Encoder(arch=arch), source), True
    if source.startswith("hf:"):
        encoder, is_scaling_known = hub.load_hub_encoder(source.removeprefix("hf:"))
        return Pretrained(encoder, "hub"), is_scaling_known

    scaling = None
    if source == "imagenet":
        saved, scaling = hub.fetch_imagenet_weights(arch), ["imagenet"]
    elif source == "chexpert":
        saved, scaling, arch = external.read_weights(downloads.fetch_chexpert_weights()), CHEXPERT_SCALING, DEFAULT_ARCH
    else:
        is_url = re.match("https?://", source)
        file = downloads.fetch_url(source) if is_url else checkpoint.find_model_file(source, "--init")
        saved = external.read_weights(file)
        if "format_version" in saved:
            return _load_native_file(saved, file), True
    source_kind = source if scaling else "file"
    encoder, identified_scaling = external.extract_encoder(saved, arch, source)
    if scaling := scaling or identified_scaling:
        apply_scaling(encoder, scaling)
    return Pretrained(encoder, source_kind), scaling is not None


def _load_native_file(saved: dict[str, Any], file: Path) -> Pretrained:
    """Load a model.pt or checkpoint.pt of cxr-prognosis, with the record of its training images."""
    with checkpoint.translate_errors(file):
        saved = models.migrate_checkpoint(saved)
        is_moco = "queue" in saved["state_dict"] or saved.get("kind") == "moco"
        prefix = "encoder_q.0." if "queue" in saved["state_dict"] else "encoder."
        state = {
            key.removeprefix(prefix): value for key, value in saved["state_dict"].items() if key.startswith(prefix)
        }
        model = models.build_model(saved) if saved.get("labels") else None
        if state and not model:
            encoder = models.build_encoder(saved)
            encoder.load_state_dict(state)
    if model or not state:
        encoder = model.encoder.train() if model else _load_encoder_of_frozen_run(file.parent)
    record = leakage.read_record(
        file, is_supervised=not is_moco or saved.get("options", {}).get("is_supervised", False)
    )
    return Pretrained(encoder, "moco" if is_moco else "supervised", model, record)


def _load_encoder_of_frozen_run(run_directory: Path) -> Encoder:
    """The checkpoints of --mode cl omit the encoder, which is still that of the run's --init."""
    if (run_directory / "model.pt").exists():
        return checkpoint.load_model(run_directory / "model.pt").encoder.train()
    config = run_config.read_config(run_directory)
    runtime.seed_generators(config["seed"])
    pretrained = load_pretrained(config["init"], config.get("arch"), config.get("scaling"), config["image_size"])
    if pretrained.digest != config["init_digest"]:
        raise InputError(f"--init: {run_directory} froze the encoder of {config['init']}, which has changed since")
    return pretrained.encoder
