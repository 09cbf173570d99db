"""Open a run directory, and write its records and results. Only rank 0 accesses it."""

import json
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torchvision

from models import RiskModel
from training import checkpoint, leakage, run_config, runtime
from training.leakage import TrainingRecord
from training.runtime import print_on_rank_zero, run_on_rank_zero
from utils.cli import VERSION
from utils.files import write_json, write_text
from utils.run_files import read_json
from utils.tables import write_rows

RESULT_PATTERNS = ("*.pt", "log.jsonl", "val.csv", "test.csv", "summary.json")
RECORD_FILES = ("skipped.csv", "excluded.csv", leakage.INDEX_FILE, leakage.PATIENTS_FILE)  # written before any weights


@contextmanager
def open_run_directory(
    config: run_config.Config,
    record: TrainingRecord,
    read_errors: list[str],
    excluded_scans: list[dict[str, str]],
    last_output: str = "model.pt",
) -> Iterator[None]:
    """Lock `config["out"]`, and write which images the run uses. Raise AlreadyFinishedError if it has its results."""
    directory: Path = config["out"]

    def prepare_directory() -> None:
        cleanup.enter_context(run_config.lock_directory(directory))
        has_config = (directory / "config.json").exists()  # if not, RECORD_FILES would be a user's files
        run_config.validate_or_write_config(directory, config, RESULT_PATTERNS + (() if has_config else RECORD_FILES))
        if (directory / "model.pt").exists():
            checkpoint.load_checkpoint(directory / "model.pt")
        if (directory / "model.pt").exists() or (directory / last_output).exists():
            raise runtime.AlreadyFinishedError(f"{directory} is already finished")
        if config.get("mode") == "cl":
            _restart_if_encoder_changed(directory, config["init_digest"])
        for name in () if (directory / "checkpoint.pt").exists() else RECORD_FILES:  # from an attempt that failed
            (directory / name).unlink(missing_ok=True)
        leakage.write_record(record, directory)
        for name, rows in (
            ("skipped.csv", [{"problem": text} for text in read_errors]),
            ("excluded.csv", excluded_scans),
        ):
            if rows:
                write_rows(directory / name, list(rows[0]), rows)

    with ExitStack() as cleanup:
        run_on_rank_zero(prepare_directory)
        yield


def _restart_if_encoder_changed(directory: Path, digest: str) -> None:
    """A frozen encoder is not in the checkpoint, whose classifier is void if --init scratch has drawn another."""
    recorded = read_json(directory / "config.json")
    if recorded["init_digest"] != digest:
        print(f"{directory} starts again: its frozen random encoder was drawn by other software versions")
        (directory / "checkpoint.pt").unlink(missing_ok=True)
        write_json(directory / "config.json", recorded | {"init_digest": digest})


def print_log_line(line: dict[str, Any]) -> None:
    numbers = [f"{key} {value:.4g}" for key, value in line.items() if isinstance(value, int | float)]
    with suppress(OSError):  # a closed terminal must not prevent the checkpoint that follows
        print_on_rank_zero("  ".join(numbers))


def write_log(directory: Path, log: list[dict[str, Any]]) -> None:
    run_on_rank_zero(lambda: write_text(directory / "log.jsonl", "".join(json.dumps(line) + "\n" for line in log)))


def write_results(
    directory: Path, model: RiskModel, precision: torch.dtype, results: dict[str, Any], last_output: str = "model.pt"
) -> None:
    """Write summary.json, which sweep.py and evaluate.py read, and then model.pt if that is the `last_output`."""
    summary = {
        "versions": {
            "cxr-prognosis": VERSION,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "torchvision": torchvision.__version__,
        },
        "device": model.encoder.device.type,
        "precision": next(name for name, dtype in runtime.PRECISIONS.items() if dtype == precision),
        "arch": model.encoder.arch_name,
    }
    run_on_rank_zero(lambda: write_json(directory / "summary.json", summary | results))
    if last_output == "model.pt":
        run_on_rank_zero(lambda: checkpoint.write_checkpoint(model, directory / "model.pt"))
    print_on_rank_zero(f"Wrote {directory / last_output}")
