import numpy as np
import pytest
from helpers import read_rows, run_prediction, write_rows
from PIL import Image

from benchmarks.matching import crop_side
from imaging import record
from imaging.cache import compute_file_key
from imaging.fingerprints import BYTE_COUNT, match_fingerprints
from imaging.record import TrainingRecord
from utils.cli import InputError

FINGERPRINTS = np.random.default_rng(0).integers(256, size=(30, BYTE_COUNT), dtype=np.uint8)
PATHS = [f"image{i}.png" for i in range(30)]


def find_leaked_rows(index):
    status = index.classify_scans(PATHS, PATHS, np.arange(30), FINGERPRINTS, is_declared=False)
    return np.flatnonzero(status == "overlap").tolist()


def read_index(directory, name="model.pt"):
    return record.read_record(directory / name, None, is_supervised=True)


def write_current_index(directory, fingerprints=FINGERPRINTS):
    record.write_record(TrainingRecord().add_fingerprints(fingerprints, labelled=True), directory)


def write_version_1_index(directory, paths=PATHS):
    np.save(directory / "trained_on.npy", np.array([compute_file_key(path) for path in paths], "S24"))


@pytest.mark.parametrize("name", ["model.pt", "checkpoint.pt"])
def test_index_separates_labelled_and_unlabelled_images(name, tmp_path):
    pretrained = TrainingRecord().add_fingerprints(FINGERPRINTS[:3], labelled=False)
    finetuned = pretrained.add_fingerprints(FINGERPRINTS[2:5], labelled=True)
    record.write_record(finetuned.add_fingerprints(FINGERPRINTS[4:6], labelled=True), tmp_path)
    index = read_index(tmp_path, name)
    assert find_leaked_rows(index) == [2, 3, 4, 5] and len(index.labelled) == 4
    assert np.flatnonzero(match_fingerprints(FINGERPRINTS, index.unlabelled)).tolist() == [0, 1, 2]


def test_index_file_is_independent_of_image_order(tmp_path):
    write_current_index(tmp_path / "a")
    write_current_index(tmp_path / "b", FINGERPRINTS[::-1])
    assert (tmp_path / "a/trained_on.npy").read_bytes() == (tmp_path / "b/trained_on.npy").read_bytes()


def test_supervised_weights_without_an_index_have_an_incomplete_record(tmp_path):
    assert read_index(tmp_path).is_incomplete
    assert not record.read_record(tmp_path / "model.pt", None, is_supervised=False).is_incomplete
    record.write_record(TrainingRecord(), tmp_path)
    assert not read_index(tmp_path).is_incomplete and read_index(tmp_path, "renamed.pt").is_incomplete
    record.write_record(TrainingRecord(is_incomplete=True), tmp_path)
    assert read_index(tmp_path).is_incomplete


def test_patient_ids_keep_their_spelling(tmp_path):
    patient_ids = np.array(["007", "7", "NA", "=1+1", "a,b"], object)
    record.write_record(TrainingRecord().add_patients(patient_ids, record.TRAINED), tmp_path)
    assert list(read_index(tmp_path).patients) == patient_ids.tolist()


def test_version_1_index_matches_and_is_inherited(tmp_path):
    write_version_1_index(tmp_path, PATHS[:2])
    index = read_index(tmp_path)
    record.write_record(index.add_fingerprints(FINGERPRINTS[5:6], labelled=True), tmp_path / "next")
    assert find_leaked_rows(read_index(tmp_path / "next")) == [0, 1, 5]


CORRUPTIONS = {
    "truncated": lambda raw: raw[:-10],
    "empty": lambda raw: b"",
    "header zeroed": lambda raw: raw[:20] + bytes(40) + raw[60:],
    "middle zeroed": lambda raw: raw[:400] + bytes(48) + raw[448:],
    "end zeroed": lambda raw: raw[:300] + bytes(len(raw) - 300),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("write_index", [write_current_index, write_version_1_index])
def test_corrupt_index_is_rejected(corruption, write_index, tmp_path):
    write_index(tmp_path)
    file = tmp_path / "trained_on.npy"
    file.write_bytes(CORRUPTIONS[corruption](file.read_bytes()))
    with pytest.raises(InputError, match="trained_on.npy is damaged"):
        read_index(tmp_path)


def test_prediction_recognises_training_images_with_one_side_cut_off(trained_run_directory, manifest, tmp_path):
    rows = [row for row in read_rows(manifest) if row["split"] == "train"][:8]
    rows += [row for row in read_rows(manifest) if row["split"] == "test"][:4]
    for i, row in enumerate(rows):
        crop_side(Image.open(row["path"]), ("left", "top", "right", "bottom")[i % 4], 0.05).save(tmp_path / f"{i}.png")
        row |= {"path": tmp_path / f"{i}.png", "patient_id": f"new-{i}", "scan_id": i}
    risks = run_prediction(
        trained_run_directory / "sip", write_rows(tmp_path / "scans.csv", rows), tmp_path / "risks.csv"
    )
    assert [row["any_96h"] != "" for row in read_rows(risks)] == [False] * 8 + [True] * 4
