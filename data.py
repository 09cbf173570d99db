"""Build the sequences of section 3.3, and read an image file of any format as a tensor."""

import math
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

HISTORY_HOURS = 360  # 3.3
MS_PER_HOUR = 3_600_000
MAX_HISTORY = 1000  # scans in one sequence
MAX_PIXELS = 80_000_000  # a large detector has 18 million
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "JPEG2000", "WEBP", "GIF", "PPM")
DECODE_BYTES_PER_PIXEL = 16  # at the peak of decoding a DICOM file


class DataError(ValueError):
    """The input cannot be used, and the message gives the cause."""


# Sequences (3.3)


class Sequences:
    """A scan's sequence is the patient's scans in the 360 hours before it, and then the scan itself.

    A scan with the same time is not history: it may have been the later one. Rows with NaN `hours`, and those in
    `excluded`, such as unreadable images, are in no history and have none.
    """

    def __init__(self, patients: Sequence[str], hours: np.ndarray, excluded: np.ndarray | None = None) -> None:
        patient_indices = {name: i for i, name in enumerate(sorted(set(patients)))}
        self.patient = np.array([patient_indices[name] for name in patients])
        hours = np.asarray(hours, np.float64)
        has_no_history = np.isnan(hours)
        if excluded is not None:
            has_no_history[excluded] = True
        self.patient[has_no_history] = -1 - np.arange(has_no_history.sum())
        self.ms = np.rint(np.nan_to_num(hours) * MS_PER_HOUR).astype(np.int64)  # integers compare exactly
        self.order = np.lexsort((self.ms, self.patient))
        window = HISTORY_HOURS * MS_PER_HOUR
        gaps = np.where(np.diff(self.patient[self.order]) != 0, window, np.diff(self.ms[self.order]).clip(max=window))
        timeline = np.concatenate([[0], gaps.cumsum()])  # all patients on one time axis, a window apart
        self.position = self.order.argsort()
        self.start = np.searchsorted(timeline, timeline - window, "right")[self.position]
        self.stop = np.searchsorted(timeline, timeline, "left")[self.position]
        if (lengths := self.stop - self.start + 1).max() > MAX_HISTORY:
            raise DataError(
                f"patient {patients[lengths.argmax()]} has {lengths.max():,} scans within {HISTORY_HOURS} hours, "
                f"above the limit of {MAX_HISTORY:,}; check the patient ids and the times"
            )

    def get_member_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the sorted rows of every scan in the sequences that end at `rows`."""
        count = len(self.order)
        depth = np.bincount(self.start[rows], minlength=count) - np.bincount(self.stop[rows], minlength=count)
        return np.union1d(self.order[depth.cumsum() > 0], rows)

    def batch(self, rows: np.ndarray) -> tuple[np.ndarray, Tensor, Tensor]:
        """Return the distinct scans in the sequences that end at `rows`, and `index` and `t` for MultiImageModel."""
        start, stop = self.start[rows, None], self.stop[rows, None]
        positions = stop + np.arange(-(stop - start).max(), 0)
        members = np.column_stack([np.where(positions >= start, self.order[positions.clip(0)], -1), rows])
        present = members >= 0
        scans = np.unique(members[present])
        index = np.where(present, np.searchsorted(scans, members), -1)
        t = (self.ms[rows, None] - self.ms[members]) * present / MS_PER_HOUR
        return scans, torch.from_numpy(index), torch.from_numpy(t).float()

    def shuffle_runs(self, rows: np.ndarray, run_length: int, rng: np.random.Generator) -> np.ndarray:
        """Shuffle `rows`, keeping up to `run_length` consecutive sequences of a patient together. Not in the paper.

        Such sequences hold nearly the same scans, and a batch encodes each of its scans once.
        """
        if run_length == 1:
            return rng.permutation(rows)
        rows = rows[self.position[rows].argsort()]
        runs = []
        for patient_rows in np.split(rows, np.flatnonzero(np.diff(self.patient[rows])) + 1):
            runs += np.array_split(patient_rows, math.ceil(len(patient_rows) / run_length))
        return np.concatenate([runs[i] for i in rng.permutation(len(runs))])


# Reading one image


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # uint8, usually resized to a square
    aspect: float  # the original's width / height


def stored_side(image_size: int) -> int:
    """Return the side at which to read images, so that a crop of 20% of the area still has `image_size` pixels."""
    return 16 * math.ceil(image_size / math.sqrt(0.2) / 16)


def read_image(path: str | Path, side: int | None = None) -> Tensor:
    """Return an image as uint8 [H, W]: grey, upright, with bone white, and with its range stretched to 0..255.

    The format is detected from the content. With `side`, the image is resized to that square.
    """
    return torch.from_numpy(decode_image(path, side).pixels)


def decode_image(path: str | Path, side: int | None = None) -> DecodedImage:
    try:
        with warnings.catch_warnings(action="ignore"):  # decoders' warnings can quote header fields
            pixels = _read_dicom_pixels(path) if is_dicom(path) else _read_pillow_pixels(path, side)
        image = Image.fromarray(_rescale_to_uint8(pixels))
    except MemoryError:  # not a DataError, which would let a valid file be skipped
        raise MemoryError(f"out of memory while decoding {path}") from None
    except Image.DecompressionBombError:
        raise DataError(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise DataError(f"{path}: neither DICOM nor an image in a known format") from None
    except Exception as error:  # each decoder raises different exception types
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise DataError(f"{path}: {reason}") from None
    aspect = round(image.width / image.height, 6)
    if side:
        image = image.resize((side, side), Image.Resampling.BILINEAR)
    return DecodedImage(np.array(image), aspect)


def _rescale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    low, high = float(pixels.min()), float(pixels.max())
    if not 0 < high - low < math.inf:
        raise ValueError("the image is constant" if low == high else "pixels are not finite")
    if pixels.dtype != np.uint8:
        pixels, low, high = _clip_outliers(pixels, low, high)
    elif (low, high) == (0, 255):
        return pixels
    return ((pixels.astype(np.float32, copy=False) - low) / (high - low) * 255 + 0.5).astype(np.uint8)


def _clip_outliers(pixels: np.ndarray, low: float, high: float) -> tuple[np.ndarray, float, float]:
    """Burnt-in text or a border, far outside the anatomy's range, would leave the anatomy few grey levels."""
    sample = pixels[:: 1 + len(pixels) // 256, :: 1 + pixels.shape[1] // 256]
    sample = sample[(low < sample) & (sample < high)]
    dark, bright = np.percentile(sample, [2, 98]) if sample.size else (low, high)
    span = bright - dark
    if span == 0 or max(dark - low, high - bright) <= 3 * span:  # white letters on real images reach 2.2
        return pixels, low, high
    anatomy = pixels[(dark - span <= pixels) & (pixels <= bright + span)]
    low, high = float(anatomy.min()), float(anatomy.max())
    return pixels.clip(low, high), low, high


def _check_shape(width: int, height: int, frames: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width} x {height} is larger than the limit of {MAX_PIXELS:,} pixels")
    if frames > 1:
        raise ValueError(f"holds {frames} frames; a radiograph has one")
    np.empty((height, width, DECODE_BYTES_PER_PIXEL), np.uint8)  # C decoders report a failed allocation as damage


def _read_pillow_pixels(path: str | Path, side: int | None) -> np.ndarray:
    with Image.open(path, formats=FORMATS) as image:
        _check_shape(*image.size, frames=1 if image.format == "MPO" else getattr(image, "n_frames", 1))
        if side:
            image.draft("L", (side, side))  # a JPEG decodes faster at 1/2, 1/4 or 1/8 of its size
        is_16_bit_colour = ";16" in str(image.tile)  # of which Pillow keeps only the top 8 bits
        ImageOps.exif_transpose(image, in_place=True)
        if not image.mode.startswith(("I", "F")):
            grey = np.asarray(image.convert("L"))
            if is_16_bit_colour and np.ptp(grey) < 128:
                raise ValueError("faint 16-bit colour would lose its detail; save it as 16-bit grey")
            return grey
        white_is_zero = getattr(image, "tag_v2", {}).get(262) == 0  # Pillow honours this at 8 bits only
        return np.asarray(image, np.float32) * (-1 if white_is_zero else 1)


def is_dicom(path: str | Path) -> bool:
    with open(path, "rb") as file:
        head = file.read(132)
    return head[128:] == b"DICM" or head[:2] in (b"\x02\x00", b"\x08\x00")  # without a preamble, a tag comes first


def read_dicom_header(path: str | Path) -> Any:
    """Return the file's pydicom data set. Its pixels stay on disk until they are accessed."""
    try:
        import pydicom
    except ImportError:
        raise DataError('DICOM needs the dicom extra: pip install ".[dicom]"') from None
    return pydicom.dcmread(os.fspath(path), force=True, defer_size="64 KB")


def _read_dicom_pixels(path: str | Path) -> np.ndarray:
    header = read_dicom_header(path)
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    if "Rows" not in header:
        raise ValueError("this DICOM file holds no image, or is cut short")
    _check_shape(header.Columns, header.Rows, int(header.get("NumberOfFrames") or 1))
    pixels = stored = _read_stored_values(header, path)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, header)
    if pixels.ndim == 3:
        pixels = pixels[..., :3] @ np.array([0.299, 0.587, 0.114])
    header.RescaleSlope = header.get("RescaleSlope") or 1
    header.RescaleIntercept = header.get("RescaleIntercept") or 0
    if header.get("ModalityLUTSequence") or (header.RescaleSlope, header.RescaleIntercept) != (1, 0):
        pixels = apply_modality_lut(pixels, header)
    pixels = pixels.astype(np.float32)
    # These two attributes are equivalent; a file with both is inverted once.
    if header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE":
        pixels *= -1
    limits = [header.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if limits[0] is not None and stored.ndim == 2:
        declared = np.array([limit for limit in limits if limit is not None]).astype(stored.dtype)
        padding = (declared.min() <= stored) & (stored <= declared.max())
        pixels[padding] = pixels.min(where=~padding, initial=pixels.max())  # the image's minimum
    return _orient_upright(pixels, header.get("PatientOrientation"))


def _orient_upright(pixels: np.ndarray, orientation: Sequence[str] | None) -> np.ndarray:
    """Rotate or flip by PatientOrientation, so that the patient's left is on the right and the feet are at the bottom.

    Each value gives an axis's directions, the principal one first. A lateral view keeps the side that it faces.
    """
    if not orientation or isinstance(orientation, str) or len(orientation) != 2:
        return pixels
    rightward, downward = (value.strip().upper()[:1] for value in orientation)
    if rightward in ("H", "F") and downward in ("L", "R", "A", "P"):
        pixels, rightward, downward = pixels.T, downward, rightward
    if rightward not in ("L", "R", "A", "P") or downward not in ("H", "F"):
        return pixels
    return pixels[:: -1 if downward == "H" else 1, :: -1 if rightward == "R" else 1]


def _read_stored_values(header: Any, path: str | Path) -> np.ndarray:
    from pydicom import uid

    implicit = header.original_encoding[0]
    default_syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    syntax = header.file_meta.setdefault("TransferSyntaxUID", default_syntax).value
    with suppress(RuntimeError, NotImplementedError):
        return header.pixel_array
    if syntax in (uid.JPEGExtended12Bit, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K):
        import gdcm  # GDCM decodes these syntaxes, but pydicom's plugin does not offer them

        reader = gdcm.ImageReader()
        reader.SetFileName(os.fspath(path))
        if reader.Read() and (text := reader.GetImage().GetBuffer()):
            dtype = f"{'i' if header.PixelRepresentation else 'u'}{header.BitsAllocated // 8}"
            values = np.frombuffer(text.encode("utf-8", "surrogateescape"), dtype)
            return values.reshape(header.Rows, header.Columns, -1).squeeze()
    raise ValueError(f"its pixels are damaged, or no installed decoder reads '{syntax.name}'")
