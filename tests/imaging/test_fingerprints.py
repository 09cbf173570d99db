import zlib

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

import data
from benchmarks.matching import TRANSFORMS
from cohort import synthetic
from imaging import fingerprints as fingerprint_module
from imaging.cache import CachedImages
from imaging.fingerprints import BYTE_COUNT, compute_fingerprints, get_cached_fingerprints, match_fingerprints

RECOGNISED_TRANSFORMS = [name for name in TRANSFORMS if name not in ("cropped to 70%", "10% cut off the top")]
QUERY_BYTE_COUNT = compute_fingerprints([]).shape[1]
Y, X = np.indices((32, 32))


def fingerprint_images(images, side=80):
    """The fingerprints of Pillow images, as if cached at `side`."""
    decoded = []
    for image in images:
        pixels = np.array(image.resize((side, side), Image.Resampling.BILINEAR))
        decoded.append(data.DecodedImage(pixels, image.width / image.height))
    return compute_fingerprints(decoded)


def draw_textured_chest(rng):
    """A portrait image with a unique texture on a common outline."""
    outline = np.array(Image.fromarray(synthetic.draw_chest(0.3, np.zeros(3), rng)).resize((200, 240)))
    return (30 + 0.7 * outline + 80 * gaussian_filter(rng.normal(size=outline.shape), 2)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def images():
    rng = np.random.default_rng(0)
    return [Image.fromarray(draw_textured_chest(rng)) for _ in range(20)]


@pytest.mark.parametrize("transform", RECOGNISED_TRANSFORMS)
def test_copies_match_in_both_directions_and_across_cached_sides(transform, images):
    originals, copies = fingerprint_images(images, 80), fingerprint_images(map(TRANSFORMS[transform], images), 512)
    expected = [True] * 10 + [False] * 10
    assert match_fingerprints(copies, originals[:10]).tolist() == expected
    assert match_fingerprints(originals, copies[:10]).tolist() == expected


def test_cropped_copy_matches_a_single_reference(images):
    copies = fingerprint_images(map(TRANSFORMS["cropped to 90%"], images[:2]))
    assert match_fingerprints(copies, fingerprint_images(images[:1])).tolist() == [True, False]


def draw_framed_chest(rng):
    pixels = np.pad(draw_textured_chest(rng)[40:-40, 20:-20], 30)
    pixels[40:70, 50:110:6] = 255
    return pixels


SIMILAR_IMAGES = {
    "phantoms": lambda rng: synthetic.draw_chest(rng.random(), rng.normal(size=3), rng),
    "smooth phantoms": lambda rng: synthetic.draw_chest(0.3, rng.normal(0, 0.3, 3), rng, 192),
    "tiny phantoms": lambda rng: synthetic.draw_chest(0.3, np.zeros(3), rng, 32),
    "one frame and label": draw_framed_chest,
    "noise": lambda rng: rng.integers(256, size=(16, 16)),
    "stripes": lambda rng: 200 * (X // 4 % 2) + rng.integers(20, size=X.shape),
    "rows": lambda rng: rng.integers(256, size=(32, 1)) + 0 * X,
    "symmetric": lambda rng: np.pad(rng.integers(256, size=(16, 16)), (0, 16), "symmetric"),
    "flat but for a corner": lambda rng: np.pad(rng.integers(256, size=(3, 3)), (0, 61)),
}


@pytest.mark.parametrize("kind", SIMILAR_IMAGES)
def test_similar_images_do_not_match(kind):
    rng = np.random.default_rng(0)
    fingerprints = fingerprint_images(Image.fromarray(SIMILAR_IMAGES[kind](rng).astype(np.uint8)) for _ in range(200))
    assert match_fingerprints(fingerprints, fingerprints[:100]).tolist() == [True] * 100 + [False] * 100


def test_matching_spans_blocks_and_accepts_empty_arrays(images):
    rng = np.random.default_rng(0)
    queries, references = (rng.integers(256, size=(n, QUERY_BYTE_COUNT), dtype=np.uint8) for n in (700, 9000))
    references[[0, 4096, 8999]] = fingerprint_images(images[:3])
    queries[[699, 0, 300]] = fingerprint_images(map(TRANSFORMS["half size"], images[:3]))
    assert np.flatnonzero(match_fingerprints(queries, references)).tolist() == [0, 300, 699]
    assert match_fingerprints(compute_fingerprints([]), references).shape == (0,)
    assert match_fingerprints(queries, compute_fingerprints([])).tolist() == [False] * 700


def test_fingerprint_format_is_stable():
    noise = np.frombuffer(b"".join(zlib.crc32(str(i * i).encode()).to_bytes(4) for i in range(1600)), np.uint8)
    stored = np.frombuffer(bytes.fromhex("4b50894ce2e78760786c4e6bcb22c2d241bff04fdf451c45"), np.uint8)
    [actual] = compute_fingerprints([data.DecodedImage(noise.reshape(80, 80), 0.8)])
    assert np.unpackbits(actual[:BYTE_COUNT:16] ^ stored).sum() <= 4


def test_cached_images_are_fingerprinted_once(images, tmp_path, monkeypatch):
    paths = [str(tmp_path / f"{i}.png") for i in range(3)]
    for image, path in zip(images, paths, strict=False):
        image.save(path)
    expected = compute_fingerprints([data.decode_image(path, 80) for path in paths])

    def assert_cached(paths, expected):
        cached = CachedImages(paths, tmp_path / "cache", 80)
        np.testing.assert_array_equal(get_cached_fingerprints(cached), expected[:, :BYTE_COUNT], strict=True)
        rows = np.arange(len(paths))[::2]
        np.testing.assert_array_equal(get_cached_fingerprints(cached, rows), expected[rows], strict=True)

    assert_cached(paths, expected)
    monkeypatch.setattr(CachedImages, "read_entry", None)
    assert_cached(paths[::-1], expected[::-1])
    assert_cached([], expected[:0])


def test_correlation_is_the_best_real_part_over_all_zooms():
    a, b = np.random.default_rng(0).integers(256, size=(2, 50, 16, 12), dtype=np.uint8)
    a_terms, b_terms = ((2.0 * np.unpackbits(views, axis=2) - 1).view(complex) for views in (a, b))
    by_zoom = (a_terms * b_terms.conj()).sum(2) @ fingerprint_module.ZOOM_PHASES
    np.testing.assert_allclose(
        fingerprint_module._compute_correlations(a, b), np.abs(by_zoom.real).max(1) / 1536, atol=1e-6
    )


def test_nih_duplicate_under_two_patient_ids_is_found(real_data):
    paths = sorted((real_data / "nih/images").glob("00005[45]*"))
    is_query = np.array([path.name < "000055" for path in paths])
    fingerprints = compute_fingerprints([data.decode_image(path, 80) for path in paths])
    is_match = match_fingerprints(fingerprints[is_query], fingerprints[~is_query])
    assert [path.stem for path in np.array(paths)[is_query][is_match]] == ["00005403_024"]


@pytest.mark.parametrize("transform", RECOGNISED_TRANSFORMS)
def test_copies_of_real_images_match(transform, real_data):
    images = [Image.open(path).convert("L") for path in sorted((real_data / "hannover/png").iterdir())[:20]]
    copies = fingerprint_images(map(TRANSFORMS[transform], images), 144)
    assert match_fingerprints(copies, fingerprint_images(images[:10])).tolist() == [True] * 10 + [False] * 10
