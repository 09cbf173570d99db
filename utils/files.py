"""Write files atomically, and replace or delete only the files that this project wrote."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from utils.cli import InputError

PARTIAL_PATTERN = "." + "[0-9a-f]" * 16 + ".partial"


@contextmanager
def open_atomic(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Open a temporary file that replaces `path` after it has been written and synced.

    A symbolic link is followed. A FIFO or a device cannot be replaced, so it is written directly.
    """
    options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": "", "errors": "backslashreplace"}
    try:
        with _open_replacement(path, mode, options) if _is_replaceable(path) else open(path, mode, **options) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _is_replaceable(path: Path) -> bool:
    if path.is_file() and any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2)):
        raise InputError(f"cannot write {path}: standard output or error is redirected to it; choose another path")
    return path.is_file() or not path.exists()


@contextmanager
def _open_replacement(path: Path, mode: str, options: dict[str, Any]) -> Iterator[IO[Any]]:
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(target.parent) as staging:
        with open(staging / "file", mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (staging / "file").replace(target)


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, after removing those that killed processes left there.

    A live process holds a lock on its directory, which gets its final name only then.
    """
    _remove_abandoned_partials(parent)
    new_directory = parent / f".{os.urandom(8).hex()}"
    new_directory.mkdir()
    with _try_lock(new_directory):
        staging = new_directory.rename(f"{new_directory}.partial")
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _remove_abandoned_partials(directory: Path) -> None:
    for path in directory.glob(PARTIAL_PATTERN):
        with suppress(OSError), _try_lock(path) as is_abandoned:
            if is_abandoned and path.is_dir():
                shutil.rmtree(path)
            elif is_abandoned:
                path.unlink()


@contextmanager
def _try_lock(path: Path) -> Iterator[bool]:
    """Yield whether the lock was acquired. A file system without locks never grants one."""
    with ExitStack() as cleanup:
        is_acquired = False
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_acquired = True
        yield is_acquired


def write_text(path: Path, text: str) -> None:
    with open_atomic(path) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


def protect_inputs(output: Path, inputs: Iterable[str | Path | None]) -> None:
    if output.exists() and any(path and os.path.exists(path) and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is also an input; choose another --out")


def hash_file(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class OutputDirectory:
    """A directory with a record of the files that one `kind` of command wrote there, by name and SHA-256.

    A file that is absent from the record, or that was edited since, is the user's. It is never replaced or deleted.
    """

    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.record_path = path, path / f".{kind}-files.json"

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
        with create_staging_directory(self.path) as staging:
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
