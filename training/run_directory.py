"""Open a run directory, and write its records and results. It has one writer, rank 0, and one config.json."""

import json
import platform
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torchvision

import models
from imaging.record import INDEX_FILE, PATIENTS_FILE, TrainingRecord, write_record
from models import RiskModel
from pretrained import external, sources
from training.config import OPTIMIZER_FLAGS
from training.distributed import AlreadyFinishedError, run_on_rank_zero
from utils import devices
from utils.cli import VERSION, InputError
from utils.files import compute_digest, hold_lock, read_json, write_json
from utils.tables import write_rows

Config = dict[str, Any]  # of config.json: the flags by `dest`, `script`, and the digests of --data and --init
RESULT_PATTERNS = ("*.pt", "log.jsonl", "val.csv", "test.csv", "summary.json")
RECORD_FILES = ("skipped.csv", "excluded.csv", INDEX_FILE, PATIENTS_FILE)  # written before any weights
UNCOMPARED_KEYS = {"out", "cache", "workers", "device", "precision", "compile", "checkpoint_minutes", "skip_unreadable"}
UNCOMPARED_KEYS |= {"data", "init"}  # their digests are compared
OTHER_SOURCE_NOTE = "Other code made that run; for this code, choose another --out"
SOURCE_FILES = "models.py augment.py data.py metrics.py moco_pretrain.py finetune_single.py train_mip.py sweep.py"
SOURCE_PACKAGES = "baselines cohort imaging inference pretrained training utils"


@contextmanager
def open_run_directory(config: Config, record: TrainingRecord, tables: dict[str, list[dict]]) -> Iterator[None]:
    """Lock `config["out"]`, and write which images the run uses. Raise AlreadyFinishedError if it has its results."""
    directory: Path = config["out"]

    def prepare_directory() -> None:
        cleanup.enter_context(lock_directory(directory))
        has_config = (directory / "config.json").exists()  # if not, RECORD_FILES would be a user's files
        validate_or_write_config(directory, config, RESULT_PATTERNS + (() if has_config else RECORD_FILES))
        note = f". {OTHER_SOURCE_NOTE}" if has_other_source(directory) else ""
        if (directory / "model.pt").exists():
            with sources.translate_errors(directory / "model.pt"):
                models.read_checkpoint(directory / "model.pt")
        if (directory / "model.pt").exists() or (is_inner_fold(config) and (directory / "summary.json").exists()):
            raise AlreadyFinishedError(f"{directory} is already finished{note}")
        if note:
            print(f"Other code began the run in {directory}, and this code continues it")
            write_json(directory / "config.json", read_config(directory) | {"source_digest": "mixed"})
        for name in () if (directory / "checkpoint.pt").exists() else RECORD_FILES:  # from an attempt that failed
            (directory / name).unlink(missing_ok=True)
        write_record(record, directory)
        for name, rows in tables.items():
            if rows:
                write_rows(directory / name, list(rows[0]), rows)

    with ExitStack() as cleanup:
        run_on_rank_zero(prepare_directory)
        yield


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(directory / ".lock", should_wait=False):
        yield


def is_inner_fold(config: Config) -> bool:
    """Return whether the run is an inner fold of a nested sweep, of which only the scores are needed."""
    return config.get("outer_fold") is not None and config["no_test"]


def compute_source_digest() -> str:
    root = Path(models.__file__).parent
    files = [root / name for name in SOURCE_FILES.split()]
    files += sorted(file for package in SOURCE_PACKAGES.split() for file in (root / package).glob("*.py"))
    return compute_digest(*(file.read_text("utf-8") for file in files))


SOURCE_DIGEST = compute_source_digest()  # of the code that this process imported


def has_other_source(directory: Path) -> bool:
    return read_json(directory / "config.json").get("source_digest") != SOURCE_DIGEST


def validate_or_write_config(directory: Path, config: Config, output_patterns: Sequence[str]) -> bool:
    """Validate `config` if files in `directory` match the glob `output_patterns`, else write it. Return which."""
    if (directory / "config.json").exists() and read_config(directory)["script"] != config["script"]:
        output_patterns = [*output_patterns, "**/*.pt"]
    if has_outputs := any(any(directory.glob(pattern)) for pattern in output_patterns):
        _validate_config(directory, json.loads(json.dumps(config, default=str)))
    else:
        provenance = {"format_version": models.FORMAT_VERSION, "source_digest": SOURCE_DIGEST}
        write_json(directory / "config.json", config | provenance)
    return has_outputs


def _validate_config(directory: Path, config: Config) -> None:
    """Reject `config` unless it equals the recorded one. The error gives the flags that resume the run."""
    recorded = read_config(directory)
    if recorded["script"] != config["script"]:
        raise InputError(f"{directory} holds a run of {recorded['script']}; choose another --out")
    uncompared = UNCOMPARED_KEYS | {key for key in config if key.endswith("_digest") and key not in recorded}
    if not recorded.get("epochs"):  # a run without epochs takes none of these flags
        recorded["epochs"] = None
        uncompared |= {*OPTIMIZER_FLAGS, *([] if config.get("epochs") else ["epochs"])}
    if config.get("init") == recorded.get("init") == "scratch" and config.get("mode") != "cl":
        uncompared |= {"init_digest"}  # torch versions draw other weights, and the checkpoint replaces them all
    changed = [key for key, value in config.items() if key not in uncompared and recorded.get(key) != value]
    flags = {key: recorded.get(key) for key in changed if not key.endswith("_digest")}
    if flags:
        differences = "; ".join(f"{_get_flag(key)} {value}, not {config[key]}" for key, value in flags.items())
        omitted = " ".join(_get_flag(key) for key, value in flags.items() if not format_flags({key: value}))
        added = shlex.join(format_flags(flags))
        fix = " and ".join([f"omit {omitted}"] * bool(omitted) + [f"add {added}"] * bool(added))
        raise InputError(f"{directory} holds a run with {differences}. Choose another --out or, to resume it, {fix}")
    if names := " and ".join(dict.fromkeys(f"--{key.partition('_')[0]}" for key in changed)):
        raise InputError(f"{directory} holds a run with other contents of {names}; choose another --out")


def _get_flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def format_flags(values: Config) -> list[str]:
    """Return the arguments that give these values. None, False and an empty list need none."""
    argv = []
    for key, value in values.items():
        if key == "mlp" and value is False:
            argv.append("--no-mlp")
        elif value is True:
            argv.append(_get_flag(key))
        elif isinstance(value, dict) and value:  # a sweep's grid
            argv += [_get_flag(key), *(f"{name}={','.join(choices)}" for name, choices in value.items())]
        elif value is not False and value not in (None, [], {}):
            argv += [_get_flag(key), *map(str, value if isinstance(value, list) else [value])]
    return argv


def read_config(directory: Path) -> Config:
    """Return config.json, with a value for each key that an earlier release omitted, left null or named otherwise."""
    config = read_json(directory / "config.json")
    if "script" not in config:
        raise InputError(f"{directory} holds files that are not a run of cxr-prognosis; choose another --out")
    version = config.get("format_version", 1)
    tokens = config.get("scaling") or []
    if "legacy" in tokens or (version <= 2 and tokens in ([], ["equalised"]) and "init" not in config.get("grid", {})):
        for file in sorted(directory.rglob("*.pt"))[:1]:  # only the weights record which scaling was assumed
            with sources.translate_errors(file):
                config["scaling"] = external.format_scaling(models.read_checkpoint(file)["preprocessing"]) or None
    if "source_digest" not in config and config.get("initialization") == "regression" and config["mode"] != "cl":
        config["initialization"] = "stored"
    implicit = _get_implicit_flags(config, version)
    return config | {key: value for key, value in implicit.items() if config.get(key) is None}


def _get_implicit_flags(flags: Config, version: int) -> Config:
    """Return the values that format `version` used beside `flags`, for the flags that it lacked or did not record."""
    is_mip = flags["script"].endswith("train_mip")
    is_frozen = flags.get("mode") == "cl"
    implicit: Config = {"freeze_stages": 0, "disjoint_patients": False} | ({"task": "mip"} if is_mip else {})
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


def write_results(
    directory: Path, model: RiskModel, record: TrainingRecord, precision: torch.dtype, results: dict, with_model: bool
) -> None:
    """Write summary.json, which sweep.py and evaluate.py read, and then model.pt, which marks the run as finished."""
    versions = {"cxr-prognosis": VERSION, "python": platform.python_version()}
    summary = {
        "versions": versions | {"torch": torch.__version__, "torchvision": torchvision.__version__},
        "device": model.encoder.device.type,
        "precision": next(name for name, dtype in devices.PRECISIONS.items() if dtype == precision),
        "arch": model.encoder.arch_name,
    }
    run_on_rank_zero(lambda: write_json(directory / "summary.json", summary | results))
    if with_model:
        model.link_index(record.checksum)
        run_on_rank_zero(lambda: models.save(model, directory))
