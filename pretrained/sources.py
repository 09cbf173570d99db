"""Load the weights that --init or --model names, with the input scaling that they expect. No file's code is run."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

import models
from baselines.hub import HubNetwork
from imaging.record import TrainingRecord, read_record
from models import Encoder, RiskModel
from pretrained import downloads, external
from utils import devices
from utils.cli import InputError
from utils.files import compute_digest, read_json

DEFAULT_ARCH = "densenet121"


class Pretrained(NamedTuple):
    """This is everything that --init gives to a run."""

    encoder: Encoder
    source_kind: str  # scratch, imagenet, chexpert, hub, moco, supervised or file
    model: RiskModel | None = None  # the fine-tuned model that `encoder` is part of
    record: TrainingRecord = TrainingRecord()
    digest: str = ""  # of `encoder` before any training

    def compute_digests(self) -> dict[str, str]:
        """Return the keys of config.json that stand for --init: its encoder, and all else that it gives."""
        parts: list[Any] = [self.encoder.equalised, self.record.checksum, self.record.patients]
        if model := self.model:
            parts += [model.labels, model.options, model.clinical_columns]
            parts += [value.cpu() for name, value in model.state_dict().items() if not name.startswith("encoder.")]
        return {"init_digest": self.digest, "init_extras_digest": compute_digest(*parts)}


def compute_encoder_digest(encoder: Encoder) -> str:
    tensors = [encoder.mean, encoder.std, *encoder.state_dict().values()]
    return compute_digest(*(tensor.cpu() for tensor in tensors))


def load_pretrained(
    source: str,
    arch: str | None = None,
    scaling: Sequence[str] | None = None,
    image_size: int | None = None,
    seed: int = 0,
) -> Pretrained:
    """Seed torch, and load `source`; only `scratch` draws. The `arch` gmic starts from a ResNet-18 or a GMIC."""
    devices.seed_generators(seed)
    body_arch = "resnet18" if arch == "gmic" else arch
    try:
        with torch.random.fork_rng([], enabled=source != "scratch"):
            pretrained, is_scaling_known = _load_source(source, body_arch or DEFAULT_ARCH)
    except ValueError as error:
        raise error if isinstance(error, InputError) else InputError(f"--init {source}: {error}") from None
    encoder = pretrained.encoder.train()
    if arch and encoder.arch_name not in (arch, body_arch):
        raise InputError(f"--init {source} holds a {encoder.arch_name}, not a {body_arch}; omit --arch")
    if not is_scaling_known and set(scaling or ()) <= {"equalised"}:
        hint = f"so pass --scaling: {external.SCALING_HINT}"
        raise InputError(f"--init {source} does not record how its input was scaled, {hint}")
    if scaling:
        external.apply_scaling(encoder, scaling)
    encoder.input_size = image_size or encoder.input_size
    if isinstance(encoder.features, HubNetwork):
        external.probe_network(encoder)
    return pretrained._replace(digest=compute_encoder_digest(encoder))


def _load_source(source: str, arch: str) -> tuple[Pretrained, bool]:
    """Return the weights, and whether the source gave their input scaling."""
    if source == "scratch":
        return Pretrained(Encoder(arch=arch), source), True
    if source in ("imagenet", "chexpert"):
        return Pretrained(models.load_encoder(source, arch if source == "imagenet" else DEFAULT_ARCH), source), True
    if source.startswith("hf:"):
        encoder, is_scaling_known = external.load_hub_encoder(source.removeprefix("hf:"))
        return Pretrained(encoder, "hub"), is_scaling_known

    if re.match("https?://", source):
        suffix = ".safetensors" if source.endswith(".safetensors") else ".pt"
        name = hashlib.sha256(source.encode()).hexdigest()[:16] + suffix
        file = downloads.fetch_file(source, name, external.read_weights)
    elif Path(source).exists():
        file = models.find_model_file(source)
    else:
        raise ValueError("no such run directory or file, nor chexpert, imagenet, scratch or hf:NAME")
    saved = external.read_weights(file)
    if "format_version" in saved:
        return _load_native_file(saved, file), True
    encoder, scaling = external.extract_encoder(saved, arch, source)
    if scaling:
        external.apply_scaling(encoder, scaling)
    return Pretrained(encoder, "file"), scaling is not None


def _load_native_file(saved: dict[str, Any], file: Path) -> Pretrained:
    """Load a model.pt or checkpoint.pt of cxr-prognosis, with the record of its training images."""
    with translate_errors(file):
        saved = models.migrate_checkpoint(saved)
        weights = saved["state_dict"]
        model = models.build_model(saved) if saved.get("labels") else None
        encoder = model.encoder if model else models.build_encoder(saved)
        prefix = "encoder_q.0." if "queue" in weights else "encoder."
        state = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        if not model:
            models.load_weights(encoder, state or _read_frozen_weights(file.parent, encoder))
    is_moco = "queue" in weights or saved.get("kind") == "moco"
    is_supervised = not is_moco or saved.get("options", {}).get("is_supervised", False)
    record = read_record(file, saved["index_checksum"], is_supervised)
    return Pretrained(encoder, "moco" if is_moco else "supervised", model, record)


def _read_frozen_weights(run_directory: Path, encoder: Encoder) -> dict[str, torch.Tensor]:
    """Return the weights of a run's --init, which the checkpoints of --mode cl omit. `encoder` has their scaling."""
    if (run_directory / "model.pt").exists():
        return models.load(run_directory).encoder.state_dict()
    config = read_json(run_directory / "config.json")
    state = load_pretrained(config["init"], config.get("arch"), ["unit"], None, config["seed"]).encoder.state_dict()
    if compute_digest(encoder.mean, encoder.std, *state.values()) != config["init_digest"]:
        raise ValueError(f"its run froze the encoder of {config['init']}, which has changed since")
    return state


@contextmanager
def translate_errors(name: object) -> Iterator[None]:
    """Give a clear message if the model.pt or checkpoint.pt `name` cannot be used."""
    try:
        yield
    except (FileNotFoundError, PermissionError, MemoryError):
        raise
    except ImportError:
        raise InputError(f'{name} holds a hub model, which needs the hub extra: pip install ".[hub]"') from None
    except ValueError as error:
        raise InputError(f"{name} cannot be used: {error}") from None
    except Exception:  # a corrupt archive raises many exception types
        message = "is damaged, or is not a fine-tuned model.pt or checkpoint.pt of cxr-prognosis"
        raise InputError(f"{name} {message}") from None
