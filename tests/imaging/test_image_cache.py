import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from dicom_files import make_pixels, save_dicom
from helpers import ROOT
from PIL import Image

import data
from cohort.image_files import find_images
from data import DataError, read_image
from imaging import cache
from imaging.cache import CachedImages, compute_file_key, decode_images
from utils import devices

GREY = make_pixels()
GREY_12_BIT = GREY.astype(np.uint16) * 16


def save_bmp(path, pixels):
    Image.fromarray(pixels).save(path, "BMP")
    return path


@pytest.fixture
def paths(tmp_path):
    return [str(save_bmp(tmp_path / f"{i}.bmp", make_pixels(i))) for i in range(20)]


def assert_matches_files(images):
    expected = torch.stack([read_image(path, 32) for path in images.paths])
    assert torch.equal(images.read_batch(range(len(images)))[:, 0], expected)


def test_cache_decodes_each_image_once_and_prints_its_size(paths, tmp_path, monkeypatch, capsys):
    CachedImages(paths, tmp_path / "cache", 32, workers=2)
    assert "20 images (0.0 MB" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(cache, "decode_image", None)
        images = CachedImages(paths, tmp_path / "cache", 32)
        images.read_batch(range(20))
    assert_matches_files(images)


def test_content_hash_depends_on_pixels_and_aspect(paths, tmp_path):
    flat = np.repeat(GREY[:, 2:3], 40, 1)
    others = [save_bmp(tmp_path / name, flat[:, :width]) for name, width in (("a", 40), ("b", 24))]
    images = CachedImages([*paths[:2], shutil.copy(paths[0], tmp_path / "moved"), *others], tmp_path / "cache", 32)
    assert images.content_hashes[0] == images.content_hashes[2] and len(set(images.content_hashes)) == 4
    assert images.checksums[3] == images.checksums[4] == zlib.crc32(images.read_entry(4).pixels)
    assert [images.read_entry(i).aspect for i in (3, 4)] == pytest.approx([40 / 48, 0.5])


def test_drop_unreadable_keeps_the_arrays_aligned(paths, tmp_path):
    readable = CachedImages(paths, tmp_path / "cache", 32)
    images = CachedImages(["nowhere.png", *paths], tmp_path / "cache", 32)
    assert images.drop_unreadable().tolist() == list(range(1, 21))
    assert images.content_hashes.tolist() == readable.content_hashes.tolist()
    assert_matches_files(images)


def test_deleted_entry_is_not_rebuilt_from_a_changed_file(paths, tmp_path):
    images = CachedImages(paths, tmp_path / "cache", 32)
    shutil.rmtree(tmp_path / "cache")
    shutil.copy(paths[1], paths[0])
    with pytest.raises(DataError, match="0.bmp: changed while"):
        images.read_entry(0)


def test_zero_workers_need_no_main_guard_under_spawn(paths, tmp_path):
    paths.append(str(save_dicom(tmp_path / "image", GREY_12_BIT)))
    lines = [
        "import multiprocessing",
        "from imaging.cache import CachedImages",
        "multiprocessing.set_start_method('spawn')",
    ]
    lines.append(f"assert not CachedImages({paths}, 'cache', 16, workers=0).read_errors")
    (tmp_path / "script.py").write_text("\n".join(lines))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, check=True, timeout=120)


def test_decode_uses_one_worker_for_few_images_under_spawn(paths, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    images = decode_images(paths, 512, worker_count=16)  # each exceeds the pipe buffer, so no worker exits early
    np.testing.assert_array_equal(next(images).pixels, read_image(paths[0], 512))
    assert len(multiprocessing.active_children()) == 1
    assert len(list(images)) == 19


def test_replaced_file_is_decoded_again_despite_equal_size_and_mtime(paths, tmp_path):
    CachedImages(paths, tmp_path / "cache", 32)
    before = os.stat(paths[0])
    save_bmp(paths[0], 255 - GREY)
    os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_matches_files(CachedImages(paths, tmp_path / "cache", 32))


def test_corrupt_cache_entries_are_rebuilt(paths, tmp_path):
    images = CachedImages(paths, tmp_path / "cache", 32)
    first, second, third, *_ = images.directory.glob("??/*")
    first.write_bytes(first.read_bytes()[:100])
    second.unlink()
    third.write_bytes(bytes(32 * 32))
    assert_matches_files(images)


def test_two_jobs_fill_one_cache(paths, tmp_path):
    jobs = [multiprocessing.Process(target=CachedImages, args=(paths, tmp_path / "cache", 32)) for _ in range(2)]
    for job in jobs:
        job.start()
    assert [job.join() or job.exitcode for job in jobs] == [0, 0]
    assert len(list(tmp_path.glob("cache/32px/??/*"))) == 20
    assert_matches_files(CachedImages(paths, tmp_path / "cache", 32))


def test_cache_neither_changes_nor_hides_other_files(paths, tmp_path):
    (tmp_path / "32px/ab").mkdir(parents=True)
    for name in ("32px/chest.bmp", "32px/ab/a_b_c_d.bmp", "32px/PA"):
        paths.append(str(shutil.copy(paths[0], tmp_path / name)))
    (tmp_path / ".lock").write_text("another program's")
    contents = {file: file.read_bytes() for file in [*map(Path, paths), tmp_path / ".lock"]}
    assert_matches_files(CachedImages(paths, tmp_path, 32))
    assert {file: file.read_bytes() for file in contents} == contents
    assert find_images(tmp_path)[0] == sorted(paths)


def test_cache_larger_than_the_free_space_is_rejected(paths, tmp_path):
    with pytest.raises(DataError, match="the cache needs .* --cache"):
        CachedImages(paths, tmp_path / "cache", 10**8)


def test_prefetch_keeps_order():
    assert list(devices.prefetch(str, range(9), thread_count=3)) == list("012345678")


def test_cache_entry_of_another_decoder_is_not_used(paths, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # as after an edit to data.py
        patch.setattr(cache, "DECODER_DIGEST", b"edited")
        patch.setattr(data, "_rescale_to_uint8", lambda pixels: 255 - pixels)
        edited = CachedImages(paths, tmp_path / "cache", 32)
    images = CachedImages(paths, tmp_path / "cache", 32)
    assert_matches_files(images)
    assert (edited.checksums != images.checksums).all()


def test_killed_worker_is_a_memory_error(paths):
    images = decode_images(paths, 1024, worker_count=1)  # each exceeds the pipe buffer, so the worker blocks
    next(images)
    [worker] = multiprocessing.active_children()
    os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(MemoryError, match="out of memory while decoding .*1.bmp"):
        list(images)
    assert not multiprocessing.active_children()


def test_file_key_is_the_one_that_format_version_1_stored(monkeypatch):
    """The expected key was computed by release 0.1.0."""
    stat = types.SimpleNamespace(st_size=1234, st_mtime_ns=1600000000000000001, st_ctime_ns=1600000000000000002)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda _: stat)
        key = compute_file_key("/images/é.png")
    assert key == "6e5b6faa2b410b6a3e89e867"
