"""A film's fingerprint: bits that survive resizing, squeezing, a central crop, another contrast and saving again.

All chests look alike in outline, so only fine detail is kept. It is sampled on rings about the centre, whose radii grow
by a constant factor, and the bits are the signs of that map's Fourier terms (a Fourier-Mellin transform). A central
crop only shifts the rings, which turns each term's phase by a known angle. A flip or a quarter turn moves the bits in a
known way, and a negative changes them all.
"""

import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import scipy  # its parts load on first use
import torch
import torch.nn.functional as F
from PIL import Image

import data
from training import film_store

# Records hold fingerprints, so whatever changes a fingerprint makes them unusable.
SIDE = 80  # pixels; every cache holds at least this many
INNER = 0.3  # the radius of the first ring, where the film's edge is at 1
POINTS = np.outer(np.geomspace(INNER, 1, 48, endpoint=False), np.exp(2j * np.pi * np.arange(192) / 192))
RINGS = torch.view_as_real(torch.from_numpy(POINTS)).float()  # x and y of 192 points on each of 48 rings
ACROSS = np.r_[0:8, -8:0]  # the 16 terms kept across the rings, in cycles
AROUND = slice(12, 60)  # the 48 terms kept around them, at 2 bits each
SHAPE = (2, 16, 12)  # bytes, for two views: the whole film squeezed to a square, and its central square
BYTES = 384

ZOOMS = np.geomspace(0.7, 1 / 0.7, 49)
TURNS = np.exp(2j * np.pi * np.outer(ACROSS, np.log(ZOOMS) / np.log(INNER))).astype(np.complex64)


def fingerprint(films: Sequence[data.Film]) -> np.ndarray:
    """uint8 [films, BYTES]."""
    prints = np.empty((len(films), BYTES), np.uint8)
    for i, (pixels, aspect) in enumerate(films):
        central_square = torch.tensor([min(1, 1 / aspect), min(1, aspect)])
        views = torch.stack([RINGS, RINGS * central_square])
        detail = torch.from_numpy(_detail(pixels)).expand(2, 1, SIDE, SIDE)
        maps = F.grid_sample(detail, views, padding_mode="border", align_corners=False)[:, 0].numpy()
        terms = scipy.fft.fft(scipy.fft.rfft(maps)[..., AROUND], axis=1)[:, ACROSS]
        prints[i] = np.packbits(np.stack([terms.real, terms.imag], -1) > 0)
    return prints


def _detail(pixels: np.ndarray) -> np.ndarray:
    """The film's fine texture, with little of what two different films may share."""
    small = np.array(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32)
    # In flat and symmetric pictures many terms are zero. Faint noise gives those signs that no other picture has.
    small += 0.02 * np.random.default_rng(zlib.crc32(small.data)).standard_normal(small.shape, np.float32)
    detail = small - scipy.ndimage.gaussian_filter(small, 1)
    energy = scipy.ndimage.gaussian_filter(detail**2, 1.5)
    detail /= energy + np.median(energy) + 0.25  # the sharper an edge, as of a label or a border, the less it counts
    spectrum = scipy.fft.dctn(detail)
    limit = np.percentile(np.abs(spectrum), 97)  # a regular pattern, such as stripes, is a few very large terms
    return scipy.fft.idctn(spectrum.clip(-limit, limit)).astype(np.float32)


def of_cache(images: data.CachedImages) -> np.ndarray:
    """The fingerprint of each cached film, computed once."""

    def compute(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([fingerprint([images.film(i)]) for i in rows.tolist()])

    return film_store.remembered(images.folder / "fingerprints", images.contents, compute).reshape(-1, BYTES)


def distinct(prints: np.ndarray) -> np.ndarray:
    """Each fingerprint once, sorted, so that the order tells nothing about the films."""
    return np.unique(np.ascontiguousarray(prints).view(f"V{BYTES}")).view(np.uint8).reshape(-1, BYTES)


def matches(queries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each query, whether `known` holds that film or a copy of it."""
    if not len(known):
        return np.zeros(len(queries), bool)
    ours, theirs = _orientations(queries.reshape(-1, *SHAPE)), known.reshape(-1, *SHAPE)
    found = np.zeros(len(ours), bool)
    all_square = all(np.array_equal(films[:, 0], films[:, 1]) for films in (ours, theirs))
    least = math.ceil(np.interp(np.log10(len(known)), [2, 4.5], [24, 42]))  # few films allow a generous shortlist
    for view in [0] if all_square else [0, 1]:
        bar = _bar(theirs[:, view])
        for start in range(0, len(known), 4096):
            block = distinct(known[start : start + 4096]).reshape(-1, *SHAPE)[:, view]
            for i, j in _shortlist(ours[:, view], np.flatnonzero(~found), block, least):
                found[i[_correlation(ours[i, view], block[j]) >= bar]] = True
    return np.logical_or.reduce(found.reshape(8, -1))


def _orientations(prints: np.ndarray) -> np.ndarray:
    """The fingerprints of these films after none to three quarter turns, and then of all those upside down."""
    terms = _signs(np.arange(256, dtype=np.uint8)[:, None]).view(np.complex64)  # the four that each byte stands for
    turned_bytes = [np.packbits((terms * 1j ** (quarters * np.arange(4))).view(float) > 0) for quarters in range(4)]
    turned = np.concatenate([table[prints] for table in turned_bytes])
    imaginary_parts = 0b01010101
    return np.concatenate([turned, turned[:, :, -np.arange(len(ACROSS))] ^ imaginary_parts])


def _bar(views: np.ndarray) -> float:
    """The correlation that makes a copy of one of these. It rises above 0.36 only among films that are much alike."""
    i, j = np.random.default_rng(0).integers(len(views), size=(2, 1000))
    likeness = _correlation(views[i], views[j])
    of_strangers = likeness[likeness < 0.36]
    usual = np.percentile(of_strangers, 90) if len(of_strangers) else 0
    return float(np.clip(2.75 * usual, 0.36, 0.7))


def _shortlist(
    ours: np.ndarray, rows: np.ndarray, theirs: np.ndarray, least: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Positions of the pairs worth comparing in full, going by the 96 bits that a crop does not turn."""
    a, b = (np.pad(views[:, 0], [(0, 0), (0, 4)]).view(np.uint64).T.copy() for views in (ours, theirs))  # [2, films]
    for some in np.array_split(rows, 1 + len(rows) // 32):  # few enough to stay in the processor's cache
        differ = np.bitwise_count(a[0, some, None] ^ b[0]) + np.bitwise_count(a[1, some, None] ^ b[1])
        agreement = 2 * np.abs(48 - differ.view(np.int8))  # the bits that agree, less those that differ
        near_best = np.maximum(least, agreement.max(1, keepdims=True) - 12)
        pairs = np.flatnonzero(agreement >= near_best)
        for start in range(0, len(pairs), 256):
            i, j = np.unravel_index(pairs[start : start + 256], agreement.shape)
            yield some[i], j


def _correlation(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Of pairs of views, [pairs, 16, 12] on each side, at the zoom that suits each pair best. 1 is the same film."""
    a, b = _signs(ours).view(np.complex64), _signs(theirs).view(np.complex64)
    across = np.einsum("pkm,pkm->pk", a, b.conj())
    by_zoom = np.einsum("pk,kz->pz", across, TURNS)  # too small a product to be worth waking BLAS threads for
    return np.abs(by_zoom.real).max(1) / (8 * BYTES / 2)


def _signs(packed: np.ndarray) -> np.ndarray:
    return (np.unpackbits(packed, axis=-1).view(np.int8) * 2 - 1).astype(np.float32)
