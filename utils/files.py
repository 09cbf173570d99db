"""Write files atomically, lock them, and replace or delete only the files that this project wrote."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from utils.cli import InputError

PARTIAL_PATTERN = "." + "[0-9a-f]" * 16 + ".partial"  # what a killed write leaves


@contextmanager
def open_atomic(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Open a temporary file that replaces `path` after it has been written and synced.

    A symbolic link is followed. A FIFO or a device cannot be replaced, so it is written directly.
    """
    if path.is_file() and any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2)):
        raise InputError(f"cannot write {path}: standard output or error is redirected to it; choose another path")
    options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": "", "errors": "backslashreplace"}
    target = Path(os.path.realpath(path))
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        if path.exists() and not path.is_file():
            with open(path, mode, **options) as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.exists(partial):
            partial.unlink()


@contextmanager
def hold_lock(file: Path, should_wait: bool) -> Iterator[None]:
    """Lock `file`. A job that does not wait is its directory's only writer, so it removes the partial files there."""
    lock = filelock.FileLock(file)
    hint = f"If no other job is running, delete {file} and run this command again"
    try:
        lock.acquire(timeout=3)  # a killed job takes a moment to release it
    except filelock.Timeout:
        message = f"another job is writing to {file.parent}. {hint}"
        if not should_wait:
            raise InputError(message) from None
        print(f"Waiting, because {message}", file=sys.stderr)
        lock.acquire()
    except OSError as error:
        raise InputError(f"cannot lock {file}: {error.strerror}. Use a file system that has locks. {hint}") from None
    try:
        for partial in filter(Path.is_file, () if should_wait else file.parent.glob(PARTIAL_PATTERN)):
            partial.unlink()
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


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


def protect_inputs(output: Path, inputs: Iterable[str | Path | None]) -> None:
    if output.exists() and any(path and os.path.exists(path) and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is also an input; choose another --out")


def hash_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(*parts: Any) -> str:
    """Return a hash of arrays, CPU tensors and plain values."""
    result = hashlib.sha256()
    for part in parts:
        result.update(np.ascontiguousarray(part).data if hasattr(part, "__array__") else ascii(part).encode())
    return result.hexdigest()[:32]


class OutputDirectory:
    """A directory with a record of the files that one `kind` of command wrote there, by name and SHA-256.

    A file that is absent from the record, or that was edited since, is the user's. It is never replaced or deleted.
    """

    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self.record_path = path / f".{kind}-files.json"

    def find_own_files(self) -> dict[str, str]:
        """Return the hash of each recorded file that is unchanged, by name."""
        if not self.record_path.exists():
            return {}
        try:
            record = {(str(name), str(digest)) for name, digest in json.loads(self.record_path.read_bytes())}
        except (ValueError, TypeError):
            raise InputError(f"{self.record_path}: invalid JSON; delete it, or choose another directory") from None
        files = {path.name for path in self.path.iterdir() if path.is_file() and not path.is_symlink()}
        return {name: digest for name, digest in record if name in files and hash_file(self.path / name) == digest}

    def check_replaceable(self, names: Iterable[str]) -> None:
        """Raise if a file of the user has one of these `names`."""
        user_names = set(names) - self.find_own_files().keys()
        if conflicts := sorted(name for name in user_names if os.path.lexists(self.path / name)):
            raise InputError(
                f"{self.path} has {', '.join(conflicts[:10])}, which this command did not write or which changed "
                "since; move them, or choose another directory"
            )

    @contextmanager
    def replace_files(self, delete_stale: bool) -> Iterator[Path]:
        """Yield an empty directory, and then move its files here. `delete_stale` deletes the other recorded files."""
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", self.path) as directory:
            staging = Path(directory)
            yield staging
            new_files = {path.name: hash_file(path) for path in staging.iterdir()}
            changed_names = [name for name, digest in new_files.items() if not self._has_content(name, digest)]
            self.check_replaceable(changed_names)
            own_files = self.find_own_files()
            write_json(self.record_path, [*own_files.items(), *new_files.items()])  # valid at any point of the move
            for name in own_files.keys() - new_files.keys() if delete_stale else ():
                (self.path / name).unlink()
                del own_files[name]
            for name in changed_names:
                (staging / name).replace(self.path / name)
            write_json(self.record_path, sorted((own_files | new_files).items()))

    def _has_content(self, name: str, digest: str) -> bool:
        return (self.path / name).is_file() and hash_file(self.path / name) == digest
