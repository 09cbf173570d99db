"""Read, write and hash model.pt and checkpoint.pt, with a clear message for a file that cannot be used."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

import models
from models import Encoder, RiskModel
from utils.cli import InputError
from utils.files import open_atomic


def compute_digest(*parts: Any) -> str:
    """Return a hash of arrays, CPU tensors and plain values."""
    result = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray | Tensor)
        result.update(np.ascontiguousarray(part).data if is_array else ascii(part).encode())
    return result.hexdigest()[:32]


def compute_encoder_digest(encoder: Encoder) -> str:
    tensors = [encoder.mean, encoder.std, *encoder.state_dict().values()]
    return compute_digest(*(tensor.cpu() for tensor in tensors))


def write_checkpoint(content: dict[str, Any] | RiskModel, path: Path) -> None:
    buffer = io.BytesIO()  # torch would report a full disk as a RuntimeError
    if isinstance(content, RiskModel):
        models.save(content, buffer)
    else:
        torch.save(content, buffer)
    with open_atomic(path, "wb") as file:
        file.write(buffer.getbuffer())


@contextmanager
def translate_errors(name: object) -> Iterator[None]:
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


def load_checkpoint(file: Path | IO[bytes], name: object = None) -> dict[str, Any]:
    with translate_errors(name or file):
        return models.read_checkpoint(file)


def check_trained_weights(saved: dict[str, Any], expected_state: dict[str, Tensor]) -> None:
    """Raise if a checkpoint lacks a key of `expected_state`, which would then resume from its initial value."""
    added_keys = ("head.is_shorter", "head.implies_any", "head.calibration") if saved["format_version"] <= 2 else ()
    for state in filter(None, [saved["state_dict"], saved.get("best", {}).get("weights")]):
        if missing_keys := [key for key in expected_state if key not in state and not key.startswith(added_keys)]:
            raise ValueError(f"it lacks the weight {missing_keys[0]}; restore it from a backup")


def find_model_file(source: str | Path, flag: str) -> Path:
    """Return the file itself, or the model.pt of a run directory, or that of a sweep's best setting."""
    path = Path(source)
    if not path.exists():
        alternatives = ", nor chexpert, imagenet, scratch or hf:NAME" if flag == "--init" else ""
        raise InputError(f"{flag} {source}: no such run directory or file{alternatives}")
    for file in (path, path / "model.pt", path / "best/model.pt"):
        if file.is_file():
            return file
    if (path / "outer-0").exists():
        raise InputError(f"{flag} {source}: a nested sweep has no single model; sweep again without --nested")
    raise InputError(f"{flag} {source}: no model.pt here; if the run is unfinished, run its command again")


def load_model(file: Path) -> RiskModel:
    with translate_errors(file):
        return models.load(file)


def load_risk_model(file: Path) -> RiskModel:
    model = load_model(file)
    if not model.labels:
        raise InputError(f"{file} is only pretrained (MoCo) and gives no risks; fine-tune it first, as --init")
    return model
