"""Download weights into torch.hub's `checkpoints` directory. A failed or wrong download leaves no file."""

import hashlib
import http.client
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock

from training import external
from utils.cli import InputError
from utils.files import create_staging_directory, hash_file

# JF Healthcare's DenseNet-121 (Ye et al., arXiv:2005.14480; Apache-2.0), trained on CheXpert's findings.
CHEXPERT_COMMIT = "4efbb4b251e7908cf855e4494ea6b9d2b8f4fbaa"
CHEXPERT_URL = f"https://github.com/jfhealthcare/Chexpert/raw/{CHEXPERT_COMMIT}/config/pre_train.pth"
CHEXPERT_SHA256 = "d2f2d704bcd0bbfbf3dc5cd34dd930215adf39dd9afda22ab4223b5b22bb546b"
CHEXPERT_FILE_NAME = "chexpert_densenet121-d2f2d704.pth"


def fetch_chexpert_weights() -> Path:
    def verify_hash(file: Path) -> None:
        if (digest := hash_file(file)) != CHEXPERT_SHA256:
            raise InputError(f"{file.name} has SHA-256 {digest}, not {CHEXPERT_SHA256}")

    file = _fetch_file(CHEXPERT_URL, CHEXPERT_FILE_NAME, verify_hash)
    try:
        verify_hash(file)  # a user may have put it there
    except InputError as error:
        raise InputError(f"--init chexpert: {error}; delete it from {file.parent} to download it again") from None
    return file


def fetch_url(url: str) -> Path:
    suffix = ".safetensors" if url.endswith(".safetensors") else ".pt"
    return _fetch_file(url, hashlib.sha256(url.encode()).hexdigest()[:16] + suffix, external.read_weights)


def _fetch_file(url: str, name: str, verify: Callable[[Path], object]) -> Path:
    """Return the file `name`. If it is absent, download it, and keep it unless `verify` raises an InputError."""
    file = Path(torch.hub.get_dir(), "checkpoints", name)
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.parent.with_name(".cxr-prognosis.lock")), create_staging_directory(file.parent) as staging:
            try:
                if not file.exists():  # another rank may have held the lock
                    torch.hub.download_url_to_file(url, str(staging / name))
                    verify(staging / name)  # a proxy may answer with an error page
                    (staging / name).replace(file)
            except (OSError, http.client.HTTPException, InputError) as error:
                raise InputError(f"--init: the download failed ({error}). Offline, save {url} as {file}") from None
    return file
