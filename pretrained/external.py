"""Load another project's checkpoint or hub model without running its code, and find its input scaling."""

import json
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
from pretrained.downloads import IMAGENET_SCALING, fetch_hub_file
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
DROPPED_CONFIG_KEYS = ("auto_map", "attn_implementation", "id2label", "label2id")  # the first two can name remote code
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


# Vision models of transformers, for --init hf:NAME


def load_hub_encoder(source: str) -> tuple[Encoder, bool]:
    """Return the model of NAME[@REVISION] or DIRECTORY, and whether it states its scaling. No remote code is run."""
    transformers = import_optional("transformers", "hub")
    transformers.logging.set_verbosity_error()  # it would list every weight of a classifier or a text tower
    name, revision = _resolve_source(source)
    arch = _select_vision_config(_read_json(name, "config.json", revision), source)
    processor = _read_json(name, "preprocessor_config.json", revision)
    processor = processor or _read_json(name, "processor_config.json", revision).get("image_processor", {})
    arch |= {"input_size": _get_input_size(processor, arch), "feature_width": 0}  # `probe_network` measures the width
    if revision:
        arch |= {"repository": name, "revision": revision}
    scaling = _get_scaling(processor)
    try:
        encoder = Encoder(*scaling or ([0] * 3, [1] * 3), False, arch)
        network, missing_names = encoder.features.build_network(name, revision=revision)
    except MemoryError:
        raise
    except Exception as error:  # transformers and its file readers raise many exception types
        raise InputError(f"--init hf:{source} cannot be loaded: {error}") from None

    # ViT's dense pooler may be random, and the files cannot tell. BEiT's LayerNorm works with its initial weights.
    missing_names = [name for name in missing_names if not name.startswith("pooler.layernorm.")]
    has_dense_pooler = hasattr(getattr(network, "pooler", None), "dense")
    if unusable_names := [name for name in missing_names if not name.startswith("pooler.")]:
        raise InputError(f"--init hf:{source} lacks the weight {unusable_names[0]}")
    if missing_names or has_dense_pooler:
        network.pooler = None
        arch["network_options"] = {"add_pooling_layer": False}
    encoder.features.network = network
    return encoder, scaling is not None


def _resolve_source(source: str) -> tuple[str, str | None]:
    """Return a directory and None, or a repository and the commit that its revision names now."""
    if Path(source).is_dir():
        return source, None
    name, _, revision = source.partition("@")
    if Path(name).is_dir():
        raise InputError(f"--init hf:{source}: the directory {name} has no revisions; omit @{revision}")
    return name, fetch_hub_file(name, "config.json", revision or None).parent.name


def _read_json(name: str, file: str, revision: str | None) -> dict[str, Any]:
    """Return the contents of the model's `file`, which are empty if it has no such file."""
    cached_file = import_optional("transformers.utils", "hub").cached_file
    try:
        path = Path(cached_file(name, file, revision=revision))
    except (OSError, TypeError):
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"--init hf:{name}: its {file} is damaged ({error})") from None


def _select_vision_config(config: dict[str, Any], source: str) -> dict[str, Any]:
    """Return the configuration of the model or, for one like CLIP, of its vision tower."""
    transformers = import_optional("transformers", "hub")
    model_type = config.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        reason = f"transformers {transformers.__version__} has no model_type {model_type}, and remote code is never run"
        raise InputError(f"--init hf:{source}: {reason if model_type else 'it has no config.json with a model_type'}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    if "vision_config" in config:
        config_class = type(transformers.AutoConfig.for_model(**config).vision_config)
        config = config["vision_config"] | {"model_type": config_class.model_type}
    network_class = transformers.MODEL_MAPPING.get(config_class, None)
    if getattr(network_class, "main_input_name", None) != "pixel_values" or model_type == "timm_wrapper":
        raise InputError(f"--init hf:{source} is a {model_type} model, in which AutoModel has no vision encoder")
    arch = {key: value for key, value in config.items() if not key.startswith("_") and key not in DROPPED_CONFIG_KEYS}
    return arch | {"mask_ratio": 0.0} if model_type == "vit_mae" else arch


def _get_input_size(processor: dict[str, Any], config: dict[str, Any]) -> int:
    crop_size = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop_size or processor.get("size") or config.get("image_size", 224)
    return int(np.max([side for side in size.values() if side] if isinstance(size, dict) else size))


def _get_scaling(processor: dict[str, Any]) -> tuple[list[float], list[float]] | None:
    """Return the mean and standard deviation on 0..255, if the preprocessor states them and applies nothing else."""
    unit = 1 / processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    is_normalized = processor.get("do_normalize", True)
    mean, std = (processor.get("image_mean"), processor.get("image_std")) if is_normalized else (0, 1)
    if mean is None or std is None or processor.get("rescale_offset") or processor.get("include_top"):
        return None
    return (unit * np.broadcast_to(mean, 3)).tolist(), (unit * np.broadcast_to(std, 3)).tolist()


@torch.enable_grad()
def probe_network(encoder: Encoder) -> None:
    """Encode one image of `input_size`, which gives the width, and freeze the parameters that were not used.

    DDP would wait for their gradients. A mask token is one: it is used only in masked pretraining.
    """
    try:
        features = encoder.eval()(torch.zeros(1, 1, encoder.input_size, encoder.input_size))
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # the exception type depends on the model
        message = f"this {encoder.arch_name} model cannot encode an image of {encoder.input_size} px ({error})"
        raise InputError(f"--init: {message}; pass the --image-size that it was trained at") from None
    assert isinstance(encoder.arch, dict)
    encoder.width = encoder.arch["feature_width"] = features.shape[1]
    features.sum().backward()
    for parameter in encoder.train().parameters():
        parameter.requires_grad_(parameter.grad is not None)
    encoder.zero_grad()
