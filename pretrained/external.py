"""Read another project's checkpoint without running its code, and find its encoder and input scaling."""

import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from models import Encoder, check_archive
from pretrained.downloads import IMAGENET_SCALING
from utils.cli import InputError, import_optional

EXPORT_HINT = (
    "Code in a file is never run. If it is a pickled module that you trust, export its weights with\n"
    "  torch.save(torch.load({file!r}, weights_only=False).state_dict(), 'weights.pt')"
)
IGNORED_PICKLE_GLOBALS = [  # often saved beside the weights. A file in torch's zip format lists such names itself
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "pytorch_lightning.callbacks.early_stopping.EarlyStopping",
    "pytorch_lightning.utilities.parsing.AttributeDict",
]
KEY_RENAMES = {  # to torchvision's names
    r"_orig_mod\.": "",  # torch.compile
    r"(denselayer\d+)\.layers\.": r"\1.",  # MONAI
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",  # torchvision before 0.3, and so CheXNet
}
SCALINGS = {  # the mean and standard deviation on 0..255, and whether histograms were equalised
    "imagenet": IMAGENET_SCALING,
    "torchxrayvision": ([127.5] * 3, [127.5 / 1024] * 3, False),
    "unit": ([0.0] * 3, [255.0] * 3, False),
    "authors": ([0.0] * 3, [1.0] * 3, True),
    "moco-cxr": ([255 * 0.5020] * 3, [255 * 0.085585] * 3, True),
}
SCALING_HINT = (
    f"one of {', '.join(SCALINGS)}, or a mean and a standard deviation on 0..255; "
    "add equalised if its histograms were normalised"
)
SCALINGS_BY_PREFIX = {"model.encoder_q.": "authors", "module.encoder_q.": "moco-cxr", "module.densenet121.": "imagenet"}
IMAGENET_CLASSIFIER_PATTERN = re.compile(r"(module\.)?(classifier|classifier\.2|fc)\.weight")
MOMENTUM_ENCODER_PATTERN = re.compile(r"encoder_k|key_enc|momentum|(?<![a-z])ema|teacher|target")


class _PickleStub:
    """This class replaces any class or function that a pickle names."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_weights(file: Path) -> dict[str, Any]:
    """Return the file's tensors and plain values."""
    is_safetensors = file.suffix == ".safetensors"
    load = import_optional("safetensors.torch", "imagenet").load_file if is_safetensors else _unpickle_weights
    try:
        return dict(load(file))
    except (PermissionError, MemoryError):
        raise
    except Exception:  # a corrupt pickle raises many exception types
        message = "is damaged, or is not a checkpoint of tensors and plain values"
        raise InputError(f"{file} {message}. {EXPORT_HINT.format(file=str(file))}") from None


def _unpickle_weights(file: Path) -> Any:
    names = IGNORED_PICKLE_GLOBALS
    if zipfile.is_zipfile(file):
        check_archive(file)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    stubs: list[Any] = [(OrderedDict if name.endswith("Dict") else _PickleStub, name) for name in names]
    with torch.serialization.safe_globals(stubs), warnings.catch_warnings(action="ignore"):
        return torch.load(file, "cpu", weights_only=True)


def _iterate_tensors(saved: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor at any depth, under a dotted name."""
    for key, value in saved.items():
        if isinstance(value, Mapping):
            yield from _iterate_tensors(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            name = f"{prefix}{key}"
            for pattern, replacement in KEY_RENAMES.items():
                name = re.sub(pattern, replacement, name)
            yield name, value


def extract_encoder(saved: dict[str, Any], arch: str, source: str) -> tuple[Encoder, list[str] | None]:
    """Return the encoder, under whatever prefix the file has, and its --scaling if the file determines that."""
    encoder = Encoder(arch=arch)
    stored = dict(_iterate_tensors(saved))
    location = _locate_body(encoder, stored)
    if location is None:
        message = f"no key matches a {arch} (it starts {list(stored)[:3]}); --arch names other networks"
        raise InputError(f"--init {source}: {message}. {EXPORT_HINT.format(file=source)}")
    prefix, body = location

    expected = body.state_dict(prefix=prefix)
    if arch.startswith("convnext"):  # its last norm follows the pooling
        expected |= encoder.pool[1].state_dict(prefix=prefix.removesuffix("features.") + "classifier.0.")
    stem_key = next(iter(expected))
    is_grey = stem_key in stored and stored[stem_key].shape[1:2] == (1,)
    if is_grey:
        stored[stem_key] = stored[stem_key].repeat(1, 3, 1, 1) / 3

    stages = tuple(f"{prefix}{name}." for name, _ in body.named_children())
    if unexpected := [name for name in stored if name.startswith(stages) and name not in expected]:
        raise InputError(f"--init {source} is not a {arch}: it also has {unexpected[0]}; see --arch")
    for name, target in expected.items():
        value = stored.get(name, target if name.endswith("num_batches_tracked") else None)
        if value is None or value.shape != target.shape:
            raise InputError(f"--init {source} is not a {arch}: {name} is missing or has another shape")
        target.copy_(value)
    scaling = _identify_scaling(saved, is_grey)
    return encoder, [scaling] if scaling else None


def _locate_body(encoder: Encoder, stored: dict[str, Tensor]) -> tuple[str, nn.Module] | None:
    """Return the prefix of the body's keys, and the body with its stages named or numbered as in the file."""
    for body in (encoder.features, nn.Sequential(*encoder.features)):
        anchor_key = [name for name, value in body.named_parameters() if value.ndim == 4][1]  # the stem's is too common
        if prefixes := [name.removesuffix(anchor_key) for name in stored if f".{name}".endswith(f".{anchor_key}")]:
            return min(prefixes, key=lambda prefix: bool(MOMENTUM_ENCODER_PATTERN.search(prefix))), body
    return None


def _identify_scaling(saved: dict[str, Any], is_grey: bool) -> str | None:
    """Recognise only the exact layouts of known sources. Any other project may have scaled its input in any way."""
    weights = saved["state_dict"] if isinstance(saved.get("state_dict"), Mapping) else saved
    if any(name.endswith("op_threshs") for name, _ in _iterate_tensors(saved)):
        return "torchxrayvision"
    if is_grey:  # none of the sources below has a one-channel stem
        return None
    for name, value in weights.items():
        for prefix, scaling in SCALINGS_BY_PREFIX.items():
            if str(name).startswith(prefix):
                return scaling
        if IMAGENET_CLASSIFIER_PATTERN.fullmatch(str(name)) and value.shape[:1] == (1000,):
            return "imagenet"
    return None


def apply_scaling(encoder: Encoder, scaling: Sequence[str]) -> None:
    """Apply a value of --scaling. `equalised` alone leaves the mean and standard deviation unchanged."""
    tokens = [token for token in scaling if token != "equalised"]
    encoder.equalised = "equalised" in scaling
    if not tokens:
        return
    if len(tokens) == 1 and tokens[0] in SCALINGS:
        mean, std, equalised = SCALINGS[tokens[0]]
        encoder.equalised |= equalised
    elif len(tokens) == 2 and all(re.fullmatch(r"-?\d*\.?\d+", token) for token in tokens) and float(tokens[1]) > 0:
        mean, std = [float(tokens[0])] * 3, [float(tokens[1])] * 3
    else:
        raise InputError(f"--scaling takes {SCALING_HINT}")
    encoder.mean.copy_(torch.tensor(mean).view(3, 1, 1))
    encoder.std.copy_(torch.tensor(std).view(3, 1, 1))


def format_scaling(preprocessing: dict[str, Any]) -> list[str]:
    """Return the value of --scaling for a stored `preprocessing`, without the statistics if no value can give them."""
    mean, std = preprocessing["mean"], preprocessing["std"]
    tokens = []
    if np.allclose([mean, std], SCALINGS["imagenet"][:2]):
        tokens = ["imagenet"]
    elif len(set(mean)) == len(set(std)) == 1:
        tokens = [str(mean[0]), str(std[0])]
    return tokens + ["equalised"] * preprocessing["equalised"]


def describe_scaling(encoder: Encoder) -> str:
    def format_channels(values: Tensor) -> str:
        return "/".join(dict.fromkeys(f"{value:.4g}" for value in values.flatten().tolist()))

    histogram = "equalised" if encoder.equalised else "not equalised"
    return f"0..255, {histogram}, mean {format_channels(encoder.mean)}, std {format_channels(encoder.std)}"
