import multiprocessing
import time

import numpy as np
import pytest

from imaging import cache


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(cache, "BLOCK_SIZE", 4)


def build_rows(numbers):
    return (np.array(numbers)[:, None] + np.arange(1000)).astype(np.float32)


def list_cache_misses(directory, numbers, before_block=lambda misses: None):
    """The numbers whose rows were not cached."""
    numbers, misses = np.array(numbers, int), []

    def compute_rows(positions):
        before_block(misses)
        misses.extend(numbers[positions].tolist())
        return build_rows(numbers[positions])

    result = cache.get_or_compute_rows(directory, numbers.astype("S24"), compute_rows)
    np.testing.assert_array_equal(result, build_rows(numbers), strict=True)
    return misses


def test_each_key_is_computed_once(tmp_path):
    assert list_cache_misses(tmp_path / "cache", [9, 3, 9, 10, 1, 3, 7]) == [9, 3, 10, 1, 7]
    assert list_cache_misses(tmp_path / "cache", [7, 99, 7, 9, 2]) == [99, 2]
    assert list_cache_misses(tmp_path / "cache", [2, 10, 2]) == []
    assert len(cache.get_or_compute_rows(tmp_path / "cache", np.empty(0, "S24"), None)) == 0


def test_interrupted_job_keeps_its_complete_blocks(tmp_path):
    def raise_interrupt(misses):
        if len(misses) == 8:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list_cache_misses(tmp_path, range(10), raise_interrupt)
    assert list_cache_misses(tmp_path, range(10)) == [8, 9]


CORRUPTIONS = {
    "truncated": lambda raw: raw[: len(raw) // 2],
    "empty": lambda raw: b"",
    "first half zeroed": lambda raw: bytes(len(raw) // 2) + raw[len(raw) // 2 :],
    "values zeroed": lambda raw: raw[:5000] + bytes(100) + raw[5100:],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_block_is_recomputed(corruption, tmp_path):
    list_cache_misses(tmp_path, range(12))
    file = next(tmp_path.glob("*.npz"))
    file.write_bytes(CORRUPTIONS[corruption](file.read_bytes()))
    assert len(list_cache_misses(tmp_path, range(12))) == 4
    assert list_cache_misses(tmp_path, range(12)) == []


def test_other_files_in_the_directory_are_unchanged(tmp_path):
    for name in (".lock", "0-results.npz"):
        (tmp_path / name).write_text("not a block")
    assert list_cache_misses(tmp_path, range(3)) == [0, 1, 2]
    assert [(tmp_path / name).read_text() for name in (".lock", "0-results.npz")] == ["not a block"] * 2


def test_only_one_of_several_concurrent_jobs_computes(tmp_path):
    def run_job():
        counts.put(len(list_cache_misses(tmp_path, range(8), lambda misses: time.sleep(0.1))))

    context = multiprocessing.get_context("fork")
    counts = context.Queue()
    for _ in range(3):
        context.Process(target=run_job).start()
    assert sorted(counts.get(timeout=60) for _ in range(3)) == [0, 0, 8]
