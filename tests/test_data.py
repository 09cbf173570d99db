import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pydicom
import pytest
import torch
from dicom_files import compress_dicom, make_pixels, save_dicom
from helpers import ROOT
from PIL import Image

import data
from cohort.image_files import find_images, is_radiograph
from data import DataError, Sequences, read_image
from imaging.cache import CachedImages

GREY = make_pixels()
GREY_12_BIT = GREY.astype(np.uint16) * 16  # 12 bits in 16
SYNTAXES = ["JPEG2000Lossless", "JPEGLosslessProcess14_1", "JPEGLSLossless", "RLELossless"]


def save_image(path, image, image_format="PNG", **options):
    image.save(path, image_format, **options)
    return path


def save_with_exif_rotation(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    return save_image(path, Image.fromarray(np.rot90(GREY)), exif=exif)


def save_with_palette(path):
    image = Image.fromarray(255 - GREY).convert("P")
    image.putpalette([255 - i for i in range(256) for _ in "rgb"])
    return save_image(path, image)


def declare_padding(path, vr, value, limit=None):
    ds = pydicom.dcmread(path)
    ds.add_new("PixelPaddingValue", vr, value)
    if limit is not None:
        ds.add_new("PixelPaddingRangeLimit", vr, limit)
    ds.save_as(path)
    return path


ENCODINGS = {
    "16-bit PNG": lambda p: save_image(p, Image.fromarray(GREY_12_BIT)),
    "16-bit TIFF": lambda p: save_image(p, Image.fromarray(GREY_12_BIT), "TIFF"),
    "white-is-zero TIFF": lambda p: save_image(p, Image.fromarray(4095 - GREY_12_BIT), "TIFF", tiffinfo={262: 0}),
    "float TIFF": lambda p: save_image(p, Image.fromarray(GREY / np.float32(255)), "TIFF"),
    **{mode: lambda p, mode=mode: save_image(p, Image.fromarray(GREY).convert(mode)) for mode in ("RGB", "RGBA", "LA")},
    "palette": save_with_palette,
    "EXIF orientation": save_with_exif_rotation,
    "MONOCHROME2": lambda p: save_dicom(p, GREY_12_BIT),
    "MONOCHROME1": lambda p: save_dicom(p, 4095 - GREY_12_BIT, PhotometricInterpretation="MONOCHROME1"),
    "MONOCHROME1 and INVERSE": lambda p: save_dicom(
        p, 4095 - GREY_12_BIT, PhotometricInterpretation="MONOCHROME1", PresentationLUTShape="INVERSE"
    ),
    "signed": lambda p: save_dicom(p, GREY_12_BIT.astype(np.int16) - 2000),
    "rescaled": lambda p: save_dicom(p, 4095 - GREY_12_BIT, RescaleSlope=-2, RescaleIntercept=100),
    "empty rescale": lambda p: save_dicom(p, GREY_12_BIT, RescaleSlope=None, RescaleIntercept=None),
    "empty slope": lambda p: save_dicom(p, GREY_12_BIT, RescaleSlope=None, RescaleIntercept=-1000),
    "padding that no pixel has": lambda p: declare_padding(save_dicom(p, GREY_12_BIT), "US", 65535),
    "windows": lambda p: save_dicom(p, GREY_12_BIT, WindowCenter=[100, 2000], WindowWidth=[50, 900]),
    "RGB DICOM": lambda p: save_dicom(p, np.dstack([GREY] * 3), PhotometricInterpretation="RGB"),
    "no preamble": lambda p: save_dicom(p, GREY_12_BIT, bare=True),
    "deflated": lambda p: save_dicom(p, GREY_12_BIT, pydicom.uid.DeflatedExplicitVRLittleEndian),
    **{name: lambda p, name=name: compress_dicom(save_dicom(p, GREY_12_BIT), name) for name in SYNTAXES},
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_decodes_to_the_same_pixels(encoding, tmp_path):
    np.testing.assert_array_equal(read_image(ENCODINGS[encoding](tmp_path / "misnamed.jpg")), GREY)


ORIENTATIONS = {  # PatientOrientation, and the stored pixels of an upright image
    "L\\F": GREY,
    "R\\H": np.rot90(GREY, 2),
    "R\\F": np.fliplr(GREY),
    "L\\H": np.flipud(GREY),
    "F\\R": np.rot90(GREY),  # anticlockwise: the feet point right
    "H\\L": np.rot90(GREY, -1),
    "F\\L": GREY.T,
    "RP\\HA": np.rot90(GREY, 2),
    "P\\F": GREY,
    "A\\H": np.flipud(GREY),
    **dict.fromkeys(["", "R", "RH", "R\\", "H\\F", "R\\P"], GREY),  # incomplete, or not of an upright view
}


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_patient_orientation_is_undone(orientation, tmp_path):
    file = save_dicom(tmp_path / "image", ORIENTATIONS[orientation].copy(), PatientOrientation=orientation)
    np.testing.assert_array_equal(read_image(file), GREY)
    assert data.decode_image(file, 16).aspect == pytest.approx(40 / 48)


BORDERS = {
    "above": lambda p: declare_padding(save_dicom(p, np.pad(GREY_12_BIT, 8, constant_values=65535)), "US", 65535),
    "near": lambda p: declare_padding(save_dicom(p, np.pad(GREY_12_BIT + 900, 8)), "US", 0),
    "signed": lambda p: declare_padding(
        save_dicom(p, np.pad(GREY_12_BIT.astype(np.int16), 8, constant_values=-2000)), "SS", -2000
    ),
    "a range": lambda p: declare_padding(
        save_dicom(p, np.pad(GREY_12_BIT + 900, 8, constant_values=(3, 40))), "US", 0, 50
    ),
    "inverted and rescaled": lambda p: declare_padding(
        save_dicom(p, np.pad(5000 - GREY_12_BIT, 8), PhotometricInterpretation="MONOCHROME1", RescaleSlope=2), "US", 0
    ),
    "undeclared": lambda p: save_image(p, Image.fromarray(np.pad(GREY_12_BIT + 30000, 8))),
}


@pytest.mark.parametrize("border", BORDERS)
def test_padding_is_black_and_does_not_change_the_range(border, tmp_path):
    np.testing.assert_array_equal(read_image(BORDERS[border](tmp_path / "image")), np.pad(GREY, 8))


@pytest.mark.parametrize("values", [65535, 20000, np.linspace(30000, 65535, 9).reshape(3, 3)])
@pytest.mark.parametrize("save", [save_dicom, lambda path, pixels: save_image(path, Image.fromarray(pixels))])
def test_burnt_in_pixels_are_white_and_do_not_change_the_range(values, save, tmp_path):
    marked, expected = GREY_12_BIT.copy(), GREY.copy()
    marked[5:8, 5:8], expected[5:8, 5:8] = values, 255
    np.testing.assert_array_equal(read_image(save(tmp_path / "image", marked)), expected)


def test_dim_image_with_a_white_marker_is_equal_at_8_and_16_bits(tmp_path):
    dim = (GREY * 0.4).astype(np.uint8)
    dim[5:8, 5:8] = 255
    np.testing.assert_array_equal(read_image(save_image(tmp_path / "8", Image.fromarray(dim))), dim)
    np.testing.assert_array_equal(read_image(save_dicom(tmp_path / "16", dim.astype(np.uint16) * 16)), dim)


def write_huge_png(path, side):
    raw = bytearray(save_image(path, Image.fromarray(GREY)).read_bytes())
    raw[16:24] = struct.pack(">II", side, side)
    raw[29:33] = struct.pack(">I", zlib.crc32(raw[12:29]))
    path.write_bytes(raw)


def write_16_bit_colour_png(path):
    def pack_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in GREY_12_BIT)
    parts = [b"IHDR" + struct.pack(">IIBBBBB", 40, 48, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(pack_chunk, parts)))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-150])


def write_unknown_syntax(path):
    ds = pydicom.dcmread(compress_dicom(save_dicom(path, GREY_12_BIT), "RLELossless"))
    ds.file_meta.TransferSyntaxUID = pydicom.uid.MPEG2MPML
    ds.save_as(path)


def write_corrupt_stream(path, syntax):
    ds = pydicom.dcmread(compress_dicom(save_dicom(path, GREY_12_BIT), syntax))
    frame = next(pydicom.encaps.generate_frames(ds.PixelData, number_of_frames=1))
    ds.PixelData = pydicom.encaps.encapsulate([frame[:8] + bytes(range(200))])
    ds.save_as(path)


UNREADABLE_FILES = {
    "truncated JPEG": (lambda p: truncate_file(save_image(p, Image.fromarray(GREY), "JPEG", quality=95)), "truncated"),
    "truncated DICOM": (lambda p: truncate_file(save_dicom(p, GREY_12_BIT)), "less than expected"),
    "missing": (lambda p: None, "No such file"),
    "empty": (lambda p: p.touch(), "known format"),
    "constant": (lambda p: save_image(p, Image.new("L", (9, 9), 7)), "constant"),
    "volume": (lambda p: save_dicom(p, np.stack([GREY_12_BIT] * 3)), "3 frames"),
    "report": (lambda p: save_dicom(p, None), "no image"),
    "60,000 px PNG": (lambda p: write_huge_png(p, 60000), "limit of 80,000,000"),
    "9,000 px PNG": (lambda p: write_huge_png(p, 9000), "limit of 80,000,000"),
    "60,000 px DICOM": (lambda p: save_dicom(p, GREY_12_BIT, Rows=60000, Columns=60000), "limit of 80,000,000"),
    "12 bits in RGB": (write_16_bit_colour_png, "16-bit grey"),
    "no decoder": (write_unknown_syntax, "MPEG2"),
    **{f"corrupt {name}": (lambda p, name=name: write_corrupt_stream(p, name), "damaged") for name in SYNTAXES},
}


@pytest.mark.parametrize("workers", [0, 2])
def test_all_unreadable_files_are_reported_together(tmp_path, workers):
    paths = [str(tmp_path / name) for name in [*UNREADABLE_FILES, "good"]]
    for name, (write_file, _) in UNREADABLE_FILES.items():
        write_file(tmp_path / name)
    save_image(tmp_path / "good", Image.fromarray(GREY))
    read_errors = CachedImages(paths, tmp_path / "cache", 16, workers).read_errors
    assert list(read_errors) == list(range(len(UNREADABLE_FILES)))
    for i, (_, reason) in enumerate(UNREADABLE_FILES.values()):
        assert reason in read_errors[i].removeprefix(paths[i]) and paths[i] in read_errors[i]


LARGE_FILES = {
    "PNG": lambda path, pixels: save_image(path, Image.fromarray(pixels), compress_level=1),
    "progressive JPEG": lambda path, pixels: save_image(path, Image.fromarray(pixels), "JPEG", progressive=True),
    "JPEG-LS DICOM": lambda path, pixels: compress_dicom(save_dicom(path, pixels), "JPEGLSLossless"),
}
DECODE_WITH_LITTLE_MEMORY = """
import os, resource, sys, gdcm, pydicom
from imaging.cache import decode_images
size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (size + 30_000_000,) * 2)
for path in sys.argv[1:]:
    for worker_count in (0, 1):
        try:
            print(list(decode_images([path], 16, worker_count)))
        except MemoryError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_failed_allocation_is_a_memory_error_and_not_an_unreadable_file(tmp_path):
    pixels = GREY.repeat(100, 0).repeat(100, 1)
    paths = [write_file(tmp_path / name, pixels) for name, write_file in LARGE_FILES.items()]
    output = subprocess.check_output([sys.executable, "-c", DECODE_WITH_LITTLE_MEMORY, *paths], cwd=ROOT, text=True)
    assert output.splitlines() == [f"out of memory while decoding {path}" for path in paths for _ in range(2)]


def test_directory_search_skips_other_files_and_the_cache(tmp_path):
    (tmp_path / "deep").mkdir()
    files = [
        save_image(tmp_path / "a.png", Image.fromarray(GREY)),
        save_dicom(tmp_path / "deep" / "IM0001", GREY_12_BIT),
    ]
    save_dicom(tmp_path / "report", None)
    save_dicom(tmp_path / "DICOMDIR", None)
    save_dicom(tmp_path / "slice", GREY_12_BIT, Modality="CT")
    for name in (".DS_Store", "._x.jpg", "notes.txt"):
        (tmp_path / name).write_bytes(b"\0\5\x16\7 clutter")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    CachedImages([str(files[0])], tmp_path / "cache", 16)
    assert find_images(tmp_path) == ([str(file) for file in files], {"not images": 5, "of other modalities": 1})


def test_truncated_compressed_dicom_is_found_and_reported(tmp_path):
    truncate_file(compress_dicom(save_dicom(tmp_path / "IM1", GREY_12_BIT), "RLELossless"))
    [path], _ = find_images(tmp_path)
    with pytest.raises(DataError, match="IM1: .* cut short"):
        read_image(path)


@pytest.mark.parametrize("first_column", ["BMI", "P1 score", "Pf ratio"])
def test_table_with_an_image_signature_is_not_a_radiograph(first_column, tmp_path):
    (tmp_path / "scans.csv").write_text(f"{first_column},path,patient_id\n" + "31.5,a.png,7\n" * 20)
    assert not is_radiograph(str(tmp_path / "scans.csv"))
    assert is_radiograph(str(save_image(tmp_path / "bitmap.csv", Image.fromarray(GREY), "BMP")))


def test_12_bit_jpeg_and_htj2k(real_data):
    lossy, lossless = (read_image(real_data / "dicom" / name).float() for name in ("RG3_JPLY", "RG3_JPLL"))
    assert (lossy - lossless).abs().mean() < 1
    path = real_data / "dicom" / "made_htj2k.dcm"
    [stream] = pydicom.encaps.generate_frames(pydicom.dcmread(path).PixelData, number_of_frames=1)
    np.testing.assert_allclose(read_image(path), np.asarray(Image.open(io.BytesIO(stream))) / 4095 * 255, atol=0.51)


def test_real_dicom(real_data):
    directory = real_data / "dicom"
    assert torch.equal(read_image(directory / "RG3_J2KR.dcm"), read_image(directory / "RG3_JPLL"))
    chest = read_image(directory / "RG1_J2KI.dcm", 100).float()
    assert chest[40:60, 47:53].mean() > chest[30:50, 22:32].mean() + 30  # the spine is whiter than a lung


# Sequences


@pytest.fixture
def cohort():
    rng = np.random.default_rng(0)
    return [f"p{int(i)}" for i in 40 * rng.random(400) ** 3], rng.integers(0, 30, 400) * 36 + 0.1


def test_histories_match_brute_force(cohort):
    patients, hours = cohort
    rows = np.arange(0, 400, 3)
    scans, index, t = Sequences(patients, hours).batch(rows)
    for i, members, times in zip(rows, index.numpy(), t.numpy(), strict=True):
        earlier = [j for j in range(400) if patients[j] == patients[i] and 0 < round(hours[i] - hours[j], 6) < 360]
        member_rows = scans[members[members >= 0]]
        assert sorted(member_rows[:-1]) == earlier and member_rows[-1] == i
        np.testing.assert_allclose(times[members >= 0], hours[i] - hours[member_rows], atol=1e-4)
    np.testing.assert_array_equal(scans, Sequences(patients, hours).get_member_rows(rows))


def test_shuffle_runs_is_a_permutation_that_keeps_consecutive_scans_together():
    patients, hours = np.repeat(list("abcde"), 8).tolist(), np.tile(np.arange(8.0)[::-1], 5)
    sequences = Sequences(patients, hours)
    order, other = (sequences.shuffle_runs(np.arange(40), 4, np.random.default_rng(seed)) for seed in (0, 1))
    assert sorted(order) == list(range(40)) and order.tolist() != other.tolist()
    for run in order.reshape(-1, 4):
        assert len({patients[i] for i in run}) == 1 and np.diff(hours[run]).tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("error")  # casting NaN to an integer gives a value that depends on the CPU
def test_scan_without_a_time_has_no_history():
    sequences = Sequences(["a"] * 5, np.array([np.nan, -10, np.nan, 5, 8]), excluded=np.array([4]))
    scans, index, t = sequences.batch(np.arange(5))
    assert scans.tolist() == [0, 1, 2, 3, 4]
    assert index.tolist() == [[-1, 0], [-1, 1], [-1, 2], [1, 3], [-1, 4]]
    assert t.tolist() == [[0, 0], [0, 0], [0, 0], [15, 0], [0, 0]]


def test_history_above_the_limit_is_rejected():
    with pytest.raises(DataError, match="patient x has 1,001 scans .* limit of 1,000"):
        Sequences(["x"] * 1001, np.arange(1001) / 10)
