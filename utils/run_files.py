"""Read the JSON files of a run directory or a sweep: config.json, summary.json and log.jsonl."""

import json
from pathlib import Path
from typing import Any

from utils.cli import InputError


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in `path`, or an empty one if the file is absent."""
    return _parse_json(path, path.read_bytes()) if path.exists() else {}


def read_log(run_directory: Path) -> list[dict[str, Any]]:
    path = run_directory / "log.jsonl"
    return [_parse_json(path, line) for line in path.read_bytes().splitlines()] if path.exists() else []


def _parse_json(path: Path, content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError):
        raise InputError(f"{path}: invalid JSON; restore it from a backup, or choose another directory") from None
