"""Download pretrained weights. `models.load_encoder` needs this file alone, so it imports nothing of the project."""

import hashlib
import http.client
import os
import re
import urllib.request
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

# JF Healthcare's DenseNet-121 (Ye et al., arXiv:2005.14480; Apache-2.0), trained on CheXpert's findings.
CHEXPERT_COMMIT = "4efbb4b251e7908cf855e4494ea6b9d2b8f4fbaa"
CHEXPERT_URL = f"https://github.com/jfhealthcare/Chexpert/raw/{CHEXPERT_COMMIT}/config/pre_train.pth"
CHEXPERT_SHA256 = "d2f2d704bcd0bbfbf3dc5cd34dd930215adf39dd9afda22ab4223b5b22bb546b"
CHEXPERT_FILE_NAME = "chexpert_densenet121-d2f2d704.pth"
CHEXPERT_SCALING = ([128.0] * 3, [64.0] * 3, True)  # mean, standard deviation, and whether histograms were equalised
IMAGENET_SCALING = ([255 * m for m in (0.485, 0.456, 0.406)], [255 * s for s in (0.229, 0.224, 0.225)], False)
CONVNEXT_KEYS = {"conv_dw": "block.0", "norm": "block.2", "mlp.fc1": "block.3", "mlp.fc2": "block.5"}
TIMEOUT_SECONDS = 30


def fetch_encoder_weights(name: str, arch: str) -> tuple[dict[str, Tensor], tuple]:
    """Return the state dict of a `models.Encoder`, and its input scaling."""
    if name == "imagenet":
        return _fetch_imagenet_weights(arch), IMAGENET_SCALING
    if (name, arch) != ("chexpert", "densenet121"):
        raise ValueError(f"the encoders are imagenet, and chexpert as a densenet121; not {name} as a {arch}")
    file = fetch_file(CHEXPERT_URL, CHEXPERT_FILE_NAME, _verify_chexpert_hash)
    saved = torch.load(file, "cpu", weights_only=True)
    names = [key for key in saved if key.startswith("backbone.features.")]
    return {key.removeprefix("backbone."): saved[key] for key in names}, CHEXPERT_SCALING


def _verify_chexpert_hash(file: Path) -> None:
    if (digest := hashlib.sha256(file.read_bytes()).hexdigest()) != CHEXPERT_SHA256:
        raise ValueError(f"{file} has SHA-256 {digest}, not {CHEXPERT_SHA256}")


def fetch_file(url: str, name: str, verify: Callable[[Path], object]) -> Path:
    """Return the file `name` in torch.hub's `checkpoints`. A download that `verify` rejects leaves no file."""
    file = Path(torch.hub.get_dir(), "checkpoints", name)
    if file.exists():
        verify(file)  # a user may have put it there
        return file
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{os.urandom(8).hex()}.{name}")
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            partial.write_bytes(response.read())
        verify(partial)  # a proxy may answer with an error page
        return partial.replace(file)
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise ValueError(f"the download failed ({error}). Offline, save {url} as {file}") from None
    finally:
        partial.unlink(missing_ok=True)


def _fetch_imagenet_weights(arch: str) -> dict[str, Tensor]:
    """timm hosts torchvision's DenseNets and ResNets, and the original ConvNeXts under timm's names."""
    try:
        import huggingface_hub
        from safetensors.torch import load_file
    except ImportError:
        raise ValueError('it needs the imagenet extra: pip install ".[imagenet]"') from None
    repository = f"timm/{arch}.fb_in1k" if arch.startswith("convnext") else f"timm/{arch}.tv_in1k"
    cached = huggingface_hub.try_to_load_from_cache(repository, "model.safetensors")  # these never change
    weights = load_file(cached if isinstance(cached, str) else fetch_hub_file(repository, "model.safetensors"))
    renamed = {}
    for name, value in weights.items():
        if match := re.fullmatch(r"stages\.(\d)\.downsample\.(.+)", name):
            name = f"{2 * int(match[1])}.{match[2]}"
        elif match := re.fullmatch(r"stages\.(\d)\.blocks\.(\d+)\.gamma", name):
            name = f"{2 * int(match[1]) + 1}.{match[2]}.layer_scale"
            value = value.view(-1, 1, 1)
        elif match := re.fullmatch(r"stages\.(\d)\.blocks\.(\d+)\.(.+)\.(\w+)", name):
            name = f"{2 * int(match[1]) + 1}.{match[2]}.{CONVNEXT_KEYS[match[3]]}.{match[4]}"
        if name.startswith("head.norm."):
            renamed[name.replace("head.norm.", "pool.1.")] = value
        elif not name.startswith(("classifier.", "fc.", "head.")):
            renamed["features." + name.removeprefix("features.").replace("stem.", "0.")] = value
    return renamed


def fetch_hub_file(repository: str, file: str, revision: str | None = None) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # the hub's client raises many exception types
        raise ValueError(f"cannot get {repository}: {error}\nOffline, pass a copy of its weights") from None
