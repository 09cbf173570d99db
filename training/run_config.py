"""An output directory has one writer and one config.json, which holds the flags that its files were made with."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from models import FORMAT_VERSION
from training import checkpoint, scaling
from utils.cli import InputError
from utils.files import write_json
from utils.run_files import read_json

Config = dict[str, Any]  # the flags by argparse `dest`, `script`, and the digests of --data and --init
# These flags are neither inherited nor compared when a job resumes.
RUNTIME_KEYS = {"out", "data", "cache", "workers", "device", "precision", "compile", "checkpoint_minutes"}
RUNTIME_KEYS |= {"skip_unreadable"}
UNCOMPARED_KEYS = RUNTIME_KEYS | {"init", "format_version", "passed_flags"}  # digests stand for --data and --init


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(timeout=3)  # a killed job takes a moment to release it
    except filelock.Timeout:
        raise InputError(f"another job is writing to {directory}; wait for it, or choose another --out") from None
    with lock:
        yield


def validate_or_write_config(directory: Path, config: Config, output_patterns: Sequence[str]) -> bool:
    """Validate `config` if files in `directory` match the glob `output_patterns`, else write it. Return which."""
    if (directory / "config.json").exists() and read_config(directory)["script"] != config["script"]:
        output_patterns = [*output_patterns, "**/*.pt"]
    if has_outputs := any(any(directory.glob(pattern)) for pattern in output_patterns):
        _validate_config(directory, config)
    else:
        write_json(directory / "config.json", config | {"format_version": FORMAT_VERSION})
    return has_outputs


def _validate_config(directory: Path, config: Config) -> None:
    recorded = read_config(directory, config["script"])
    if config.get("init") == recorded.get("init") == "scratch":  # releases draw other weights from one --seed
        config = config | {"init_digest": recorded.get("init_digest")}
    changes = []
    for key, value in json.loads(json.dumps(config, default=str)).items():
        if key in UNCOMPARED_KEYS or recorded.get(key) == value:
            continue
        if key.endswith("_digest"):
            changes.append(f"other contents of --{key.removesuffix('_digest')}")
        else:
            changes.append(f"--{key.replace('_', '-')} {recorded.get(key)}, not {value}")
    if changes:
        hint = "Restore that to resume, or choose another --out"
        raise InputError(f"{directory} holds a run with {'; '.join(changes)}. {hint}")


def read_resumed_config(directory: Path, script: str) -> Config:
    """Return the config behind the weights in `directory`, without RUNTIME_KEYS. It is empty if there are none yet."""
    has_weights = (directory / "config.json").exists() and any(directory.rglob("*.pt"))
    recorded = read_config(directory, script) if has_weights else {}
    return {key: value for key, value in recorded.items() if key not in RUNTIME_KEYS}


def read_config(directory: Path, expected_script: str | None = None) -> Config:
    """Return config.json, with a value for each key that the release that wrote it omitted or left null."""
    config = read_json(directory / "config.json")
    if "script" not in config:
        raise InputError(f"{directory} holds files that are not a run of cxr-prognosis; choose another --out")
    if expected_script not in (None, config["script"]):
        raise InputError(f"{directory} holds a run of {config['script']}; choose another --out")
    version = config.setdefault("format_version", 1)

    # Versions 1 and 2 assumed a scaling, and only their weights record which.
    tokens = config.get("scaling") or []
    if "legacy" in tokens or (version <= 2 and tokens in ([], ["equalised"]) and "init" not in config.get("grid", {})):
        for file in sorted(directory.rglob("*.pt"))[:1]:
            config["scaling"] = scaling.format_scaling(checkpoint.load_checkpoint(file)["preprocessing"]) or None
    return config | {
        key: value for key, value in _get_implicit_flags(config, version).items() if config.get(key) is None
    }


def get_sweep_flags(recorded: Config, flags: Config) -> Config:
    """Return the flags that all runs of the `recorded` sweep inherit. `flags` are those passed for one setting."""
    if not recorded:
        return {}
    grid_names = {name.replace("-", "_") for name in recorded["grid"]}
    inherited = _get_implicit_flags(flags, recorded["format_version"]) | recorded.get("passed_flags", {})
    inherited["scaling"] = recorded.get("scaling")
    return {name: value for name, value in inherited.items() if name not in grid_names | RUNTIME_KEYS}


def _get_implicit_flags(flags: Config, version: int) -> Config:
    """Return the values that format `version` used beside `flags`, for the flags that it lacked or did not record."""
    is_mip, is_frozen = flags["script"].endswith("train_mip"), flags.get("mode") == "cl"
    implicit: Config = {}
    if version <= 3:
        implicit |= {"freeze_stages": 0, "disjoint_patients": False} | ({"task": "mip"} if is_mip else {})
    if version <= 2:
        implicit |= {"recipe": "default", "initialization": "zero", "keep_epoch": "best"}
        implicit |= {} if (flags.get("init") or "").startswith("hf:") else {"image_size": 224}
    if version == 2 and is_mip:
        has_no_stopping_rule = flags.get("fold") == "none" and flags.get("keep_epoch") is None
        implicit |= {"epochs": 5 if is_frozen and has_no_stopping_rule else 50, "pooling": "last"}
        implicit |= {"lr": 3e-4, "batching": "sequences"} if is_frozen else {"lr": 1e-3, "batching": "runs"}
    if version == 1:
        implicit |= {"keep_epoch": "last", "nested": False, "mlp": False, "min_area": 0.2, "probe_every": 5}
        implicit |= {"epochs": 50, "lr": 1e-3, "pooling": "sum", "batching": "sequences"} if is_mip else {}
    return implicit
