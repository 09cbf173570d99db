"""Load a vision model of transformers as an encoder, for --init hf:NAME."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models import Encoder
from pretrained.downloads import fetch_hub_file
from utils.cli import InputError, import_optional

DROPPED_CONFIG_KEYS = ("auto_map", "attn_implementation", "id2label", "label2id")  # the first two can name remote code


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
        network.pooler, arch["network_options"] = None, {"add_pooling_layer": False}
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
