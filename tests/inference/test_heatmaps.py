import shutil

import numpy as np
import pytest
import torch
from helpers import get_prediction_error, read_rows, run_prediction, run_script, write_rows
from PIL import Image

import augment
import data
import models
from baselines import gmic
from cohort import synthetic
from inference import heatmaps
from inference.scoring import FeatureClassifier
from utils.cli import InputError


def compute_features(model, paths):
    pixels = torch.stack([data.read_image(path, data.stored_side(model.image_size)) for path in paths])[:, None]
    return model.encoder(augment.plain_view(pixels, model.image_size, model.encoder.equalised))


def compute_maps(model, paths, label):
    rows, clinical = np.arange(len(paths)), np.empty((len(paths), 0), np.float32)
    classifier = FeatureClassifier(model, rows, compute_features(model, paths).numpy(), None, clinical)
    return np.array(heatmaps.compute_maps([classifier], rows, paths, label))


@pytest.fixture
def lesion_run(tiny_densenet, tmp_path_factory):
    """Return a default frozen run, and its rows. A positive image has a lesion of 3 x 3 of its 16 x 16 cells."""
    directory, rng, rows = tmp_path_factory.mktemp("lesions"), np.random.default_rng(0), []
    for i in range(120):
        pixels, (top, left) = synthetic.draw_chest(0.2, rng.normal(size=3), rng, 128), rng.integers(2, 11, 2)
        if i % 2:
            pixels[8 * top : 8 * top + 24, 8 * left : 8 * left + 24] = 255 * rng.integers(2, size=(24, 24))
        Image.fromarray(pixels).save(directory / f"{i}.png")
        split = "train" if i < 100 else "test"
        rows.append(dict(path=directory / f"{i}.png", patient_id=i, split=split, lesion=i % 2, top=top, left=left))
    flags = "--image-size 128 --mode cl --fold none --labels lesion --precision fp32".split()
    run_script("finetune_single", "--data", write_rows(directory / "m.csv", rows), *flags, "--out", directory / "run")
    return directory / "run", rows


def test_cells_are_the_centred_class_activation_map_and_sum_to_the_excess_logit(lesion_run):
    model, paths = models.load(lesion_run[0]).requires_grad_(False), [row["path"] for row in lesion_run[1]]
    features, actual = compute_features(model, paths), compute_maps(model, paths[-4:], "lesion")
    logits = model(features)[:, 0]
    np.testing.assert_allclose(actual.sum((1, 2)), logits[-4:] - logits[:100].mean(), atol=2e-3)
    pixels = torch.stack([data.read_image(path, data.stored_side(128)) for path in [*paths[:100], paths[-1]]])
    maps = model.encoder.features(model.encoder.scale_input(augment.plain_view(pixels[:, None], 128))).relu()
    expected = torch.einsum("c,chw->hw", model.head.linear.weight[0], maps[-1] - maps[:100:4].mean(0)).numpy() / 256
    np.testing.assert_allclose(actual[-1] - actual[-1].mean(), expected - expected.mean(), atol=1e-4)


def test_map_finds_a_planted_lesion(lesion_run):
    run, rows = lesion_run
    maps = compute_maps(models.load(run).requires_grad_(False), [row["path"] for row in rows[101::2]], "lesion")
    peaks = np.array([divmod(cells.argmax(), 16) for cells in maps])
    offsets = peaks - [(row["top"], row["left"]) for row in rows[101::2]]
    assert ((offsets >= 0) & (offsets < 3)).all()


def test_images_share_one_diverging_scale(lesion_run, tmp_path):
    run, rows = lesion_run
    table = write_rows(tmp_path / "m.csv", [row | {"scan_id": row["patient_id"]} for row in rows[100:104]])
    run_prediction(run, table, tmp_path / "risks.csv", "--heatmaps", tmp_path / "maps")
    sheets = np.array([Image.open(tmp_path / f"maps/{i}.png") for i in range(100, 104)], int)
    redness = sheets[:, :384, :, 0] - sheets[:, :384, :, 2]
    assert (np.sign(redness.mean((1, 2))) == [-1, 1, -1, 1]).all() and redness[1::2].max() > 100
    assert (sheets[:, -heatmaps.LEGEND_HEIGHT :] == sheets[0, -heatmaps.LEGEND_HEIGHT :]).all()


def test_files_stay_in_the_output_directory(trained_run_directory, manifest, tmp_path):
    file_names = {"../a": "_a.png", "..\\a": "_a.2.png", "胸部/Иван": "胸部_Иван.png"}
    rows = zip(read_rows(manifest), file_names, strict=False)
    table = write_rows(tmp_path / "scans.csv", [row | {"scan_id": name, "patient_id": "../p"} for row, name in rows])
    for name in ("sip", "mip"):
        run_prediction(trained_run_directory / name, table, tmp_path / "risks.csv", "--heatmaps", tmp_path / name)
    assert {row["id"]: row["file"] for row in read_rows(tmp_path / "sip/index.csv")} == file_names
    assert {file.name for file in tmp_path.glob("sip/*.png")} == set(file_names.values())
    assert [Image.open(file).width for file in tmp_path.glob("mip/*.png")] == [3 * heatmaps.SIDE]


def test_gmic_is_drawn_by_its_saliency_map(manifest):
    torch.manual_seed(0)
    resnet = models.Encoder(arch="resnet18")
    model = (
        models.SingleImageModel(gmic.convert_encoder(resnet, 2, False, 64, data.stored_side(64)), ["a", "b"])
        .eval()
        .requires_grad_(False)
    )
    path = read_rows(manifest)[0]["path"]
    x = augment.plain_view(data.read_image(path, data.stored_side(64))[None, None], 64)
    logits = model.encoder.features(model.encoder.scale_input(x)).saliency[0, 1].logit()
    np.testing.assert_allclose(compute_maps(model, [path], "b")[0], (logits - logits.mean()) / 4, atol=1e-4)


@pytest.fixture(scope="module")
def earlier_output(trained_run_directory, manifest, tmp_path_factory):
    """The heatmaps of the scans a and b, beside their table."""
    directory = tmp_path_factory.mktemp("earlier")
    rows = [{"scan_id": name, "path": row["path"]} for row, name in zip(read_rows(manifest), "ab", strict=False)]
    table = write_rows(directory / "scans.csv", rows)
    run_prediction(trained_run_directory / "sip", table, directory / "risks.csv", "--heatmaps", directory)
    return directory


@pytest.fixture
def output_directory(earlier_output, tmp_path):
    return shutil.copytree(earlier_output, tmp_path / "maps")


def read_contents(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_input_image_is_not_replaced(trained_run_directory, manifest, tmp_path):
    (images := tmp_path / "images").mkdir()
    shutil.copy(read_rows(manifest)[0]["path"], images / "a.png")
    table, contents = write_rows(tmp_path / "m.csv", [{"scan_id": "a", "path": "images/a.png"}]), read_contents(images)
    assert "a.png" in get_prediction_error(
        trained_run_directory / "sip", table, tmp_path / "risks.csv", "--heatmaps", images
    )
    assert read_contents(images) == contents


USER_FILES = {
    "image": ("b.png", lambda file: Image.new("RGB", (384, 468), "red").save(file)),
    "edited heatmap": ("b.png", lambda file: shutil.copy(file.with_name("a.png"), file)),
    "directory": ("b.png", lambda file: file.mkdir()),
    "table": ("index.csv", lambda file: file.write_text("file,id\na.png,a\n")),
}


@pytest.mark.parametrize("kind", USER_FILES)
def test_file_that_we_did_not_write_is_rejected(kind, output_directory):
    name, write_file = USER_FILES[kind]
    (output_directory / name).unlink()
    write_file(output_directory / name)
    with pytest.raises(InputError, match=f"{name}, which this command did not write"):
        heatmaps.check_outputs(output_directory, ["a", "b"], [])


@pytest.mark.parametrize("name", ["a.png", "index.csv"])
def test_earlier_output_that_is_now_an_input_is_rejected(name, output_directory, tmp_path):
    (tmp_path / "link").symlink_to(output_directory)
    with pytest.raises(InputError, match=f"{name}, which this command uses"):
        heatmaps.check_outputs(output_directory, ["a"], [None, tmp_path / "link" / name])


@pytest.mark.parametrize("deleted_name", ["risks.csv", "index.csv", "a.png"])
def test_earlier_output_is_replaced(deleted_name, trained_run_directory, output_directory):
    (output_directory / deleted_name).unlink()
    (output_directory / "notes.png").write_text("kept")
    before = read_contents(output_directory)
    flags = ["--heatmaps", output_directory, "--heatmap-label", "icu_ever"]
    run_prediction(
        trained_run_directory / "sip", output_directory / "scans.csv", output_directory / "risks.csv", *flags
    )
    after = read_contents(output_directory)
    assert after["b.png"] != before["b.png"] and after["notes.png"] == b"kept"
    assert read_rows(output_directory / "index.csv") == [{"file": f"{name}.png", "id": name} for name in "ab"]
