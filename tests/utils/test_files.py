import os
import subprocess
import sys

import pytest
from helpers import ROOT

from utils.files import hold_lock, open_atomic, write_text


def test_a_failed_write_leaves_the_directory_unchanged(tmp_path):
    files = {"out.csv": "old", ".out.csv.partial": "the user's"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(KeyboardInterrupt), open_atomic(tmp_path / "out.csv") as file:
        file.write("new")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_a_fifo_is_written_and_not_replaced(tmp_path):
    os.mkfifo(fifo := tmp_path / "pipe")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(fifo, "risks")
        assert reader.read() == "risks" and fifo.is_fifo()


def test_a_symbolic_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_text(tmp_path / "link", "risks")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "risks"


def test_standard_output_is_written_if_a_pipe_and_rejected_if_a_file(tmp_path):
    (tmp_path / "stdout").symlink_to("/dev/stdout")
    code = f"from utils.files import Path, write_text; write_text(Path('{tmp_path}/stdout'), 'risks')"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"risks"
    (tmp_path / "log").write_text("earlier output")
    with open(tmp_path / "log", "a") as log:
        result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, stdout=log, stderr=subprocess.PIPE, text=True)
    assert "is redirected" in result.stderr and (tmp_path / "log").read_text() == "earlier output"


KILLED_WRITE = """
import os, pathlib, sys
from utils.files import open_atomic
with open_atomic(pathlib.Path(sys.argv[1])) as file:
    os.kill(os.getpid(), 9)
"""


def test_only_the_holder_of_the_lock_removes_what_a_killed_write_left(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITE, tmp_path / "a"], cwd=ROOT)
    [abandoned] = tmp_path.iterdir()
    (tmp_path / "notes.partial").touch()
    with open_atomic(tmp_path / "a") as first, open_atomic(tmp_path / "b") as second:
        first.write("a")
        second.write("b")
    assert abandoned.suffix == ".partial" and abandoned.exists()
    with hold_lock(tmp_path / ".lock", should_wait=False):
        (tmp_path / ".lock").unlink()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "a", "b": "b", "notes.partial": ""}
