import pytest
from helpers import get_prediction_error, read_rows


@pytest.mark.parametrize("name", ["sip", "mip"])
def test_model_file_holds_no_ids_or_paths(name, trained_run_directory, manifest):
    content = (trained_run_directory / name / "model.pt").read_bytes()
    assert not any(row["patient_id"].encode() in content for row in read_rows(manifest))
    assert str(trained_run_directory.parent).encode() not in content


def test_corrupt_model_file_is_rejected(trained_run_directory, manifest, tmp_path):
    content = bytearray((trained_run_directory / "sip/model.pt").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 50_000] = bytes(50_000)
    (tmp_path / "model.pt").write_bytes(content)
    assert "damaged" in get_prediction_error(tmp_path / "model.pt", manifest, tmp_path / "risks.csv")
