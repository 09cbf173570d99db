"""Recognise copies of an image, whatever their file, format or size.

An image's fingerprint is invariant to resizing, a change of aspect ratio or contrast, a central crop and recompression.
All chests look alike in outline, so only fine texture is kept. It is sampled on a log-polar grid, and the bits are the
signs of that map's Fourier terms (a Fourier-Mellin transform). A central crop only shifts the rings of the grid, which
rotates each term's phase by a known angle. A flip or a quarter turn permutes the bits, and a negative inverts them.
A crop of one side moves the centre, so a query also has views on grids that undo such crops. Those are never stored.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import scipy  # its submodules load on first use
import torch
import torch.nn.functional as F
from PIL import Image

from data import DecodedImage
from imaging.cache import CachedImages, get_or_compute_rows
from utils import devices

SMALL_COHORT_SIZE = 10_000  # cross-validation makes each image a query, so all of its views are computed at once

# Fingerprints are stored in trained_on.npy, so changing any of these constants changes its format.
SIDE = 80  # pixels; every cache holds at least this many
INNER_RADIUS = 0.3  # of the first ring, where the image's edge is at 1
POINTS = np.outer(np.geomspace(INNER_RADIUS, 1, 48, endpoint=False), np.exp(2j * np.pi * np.arange(192) / 192))
POLAR_GRID = torch.view_as_real(torch.from_numpy(POINTS)).float()  # x and y of 192 points on each of 48 rings
RADIAL_TERMS = np.r_[0:8, -8:0]  # the 16 frequencies kept across the rings, in cycles
ANGULAR_TERMS = slice(12, 60)  # the 48 kept around them, at 2 bits each
VIEW_SHAPE = (16, 12)  # bytes
IMAGINARY_BITS = 0b01010101  # of a byte, which holds the real and imaginary signs of four terms
BYTE_COUNT = 384  # of the two stored views: the whole image resized to a square, and its central square

# The sides of a query's extra grids, for 2.5% or 5% cut off the reference or off the query. Each tolerates 1.5% more.
CROP_SCALES = (0.95, 0.975, 1 / 0.975, 1 / 0.95)
CROP_GRIDS = [
    POLAR_GRID + (scale - 1) * axis * (POLAR_GRID - fixed_edge)
    for scale, axis, fixed_edge in itertools.product(CROP_SCALES, torch.eye(2), (-1, 1))
]

ZOOMS = np.geomspace(0.7, 1 / 0.7, 49)
ZOOM_PHASES = np.exp(2j * np.pi * np.outer(RADIAL_TERMS, np.log(ZOOMS) / np.log(INNER_RADIUS)))
ZOOM_WEIGHTS = np.concatenate([ZOOM_PHASES.real, -ZOOM_PHASES.imag], dtype=np.float32)  # give a product's real part
MIN_CORRELATION = 0.36  # of a copy with its original


def compute_fingerprints(images: Sequence[DecodedImage], for_queries: bool = True) -> np.ndarray:
    """Return uint8 [images, bytes]: BYTE_COUNT of the stored views and then, `for_queries`, those of CROP_GRIDS."""
    crop_grids = CROP_GRIDS if for_queries else []
    fingerprints = np.empty((len(images), BYTE_COUNT + len(crop_grids) * math.prod(VIEW_SHAPE)), np.uint8)
    for i, (pixels, aspect) in enumerate(images):
        central_square = torch.tensor([min(1, 1 / aspect), min(1, aspect)])
        grids = torch.stack([POLAR_GRID, POLAR_GRID * central_square, *crop_grids])
        texture = torch.from_numpy(_extract_texture(pixels)).expand(len(grids), 1, SIDE, SIDE)
        maps = F.grid_sample(texture, grids, padding_mode="border", align_corners=False)[:, 0].numpy()
        terms = scipy.fft.fft(scipy.fft.rfft(maps)[..., ANGULAR_TERMS], axis=1)[:, RADIAL_TERMS]
        fingerprints[i] = np.packbits(np.stack([terms.real, terms.imag], -1) > 0)
    return fingerprints


def _extract_texture(pixels: np.ndarray) -> np.ndarray:
    """Return the image's high frequencies, without the edges and patterns that different images may share."""
    small = np.array(Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.float32)
    # In flat and symmetric images many terms are zero. Faint noise, seeded by the content, gives them distinct signs.
    small += 0.02 * np.random.default_rng(zlib.crc32(small.data)).standard_normal(small.shape, np.float32)
    detail = small - scipy.ndimage.gaussian_filter(small, 1)
    energy = scipy.ndimage.gaussian_filter(detail**2, 1.5)
    detail /= energy + np.median(energy) + 0.25  # suppresses sharp edges, as of a marker or a border
    spectrum = scipy.fft.dctn(detail)
    limit = np.percentile(np.abs(spectrum), 97)  # a regular pattern, such as stripes, is a few very large terms
    return scipy.fft.idctn(spectrum.clip(-limit, limit)).astype(np.float32)


def get_cached_fingerprints(images: CachedImages, query_rows: np.ndarray | None = None) -> np.ndarray:
    """Return the stored views of every image, or all views of those in `query_rows`. Each is computed once."""
    if query_rows is None and len(images) <= SMALL_COHORT_SIZE:
        return get_cached_fingerprints(images, np.arange(len(images)))[:, :BYTE_COUNT].copy()
    for_queries = query_rows is not None
    rows = np.arange(len(images)) if query_rows is None else query_rows

    def compute_row(row: int) -> np.ndarray:
        return compute_fingerprints([images.read_entry(row)], for_queries)

    def compute_rows(positions: np.ndarray) -> np.ndarray:
        with devices.split_cpu_threads(len(positions)) as thread_count:
            return np.concatenate(list(devices.prefetch(compute_row, rows[positions].tolist(), thread_count)))

    if not len(rows):
        return compute_fingerprints([], for_queries)
    directory = images.directory / ("fingerprints/queries" if for_queries else "fingerprints")
    return get_or_compute_rows(directory, images.content_hashes[rows], compute_rows)


def sort_unique_fingerprints(fingerprints: np.ndarray) -> np.ndarray:
    """Return each fingerprint once, sorted, so that the order reveals nothing about the images."""
    row_shape = fingerprints.shape[1:]
    rows = np.frombuffer(fingerprints.tobytes(), f"V{math.prod(row_shape)}")
    return np.unique(rows).view(np.uint8).reshape(-1, *row_shape)


def match_fingerprints(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return for each query whether `references` holds that image or a copy of it."""
    if not len(queries) or not len(references):
        return np.zeros(len(queries), bool)
    query_views = queries.reshape(len(queries), -1, *VIEW_SHAPE)
    reference_views = references.reshape(len(references), -1, *VIEW_SHAPE)
    whole_views = np.concatenate([_expand_orientations(query_views[:, 0]), query_views[:, 2:]], 1)
    is_match = _match_views(whole_views, reference_views[:, 0])
    if not all(np.array_equal(views[:, 0], views[:, 1]) for views in (query_views, reference_views)):  # not all square
        rows = np.flatnonzero(~is_match)
        is_match[rows] = _match_views(_expand_orientations(query_views[rows, 1]), reference_views[:, 1])
    return is_match


def _match_views(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return for `queries` [N, variants, 16, 12] whether any variant matches one of `references` [M, 16, 12]."""
    is_match = np.zeros(len(queries), bool)
    variant_count = queries.shape[1]
    views = queries.reshape(-1, *VIEW_SHAPE)
    threshold = _estimate_match_threshold(references)
    min_agreement = math.ceil(np.interp(np.log10(len(references)), [2, 4.5], [24, 42]))  # bounds the candidate count
    for start in range(0, len(references), 4096):
        block = sort_unique_fingerprints(references[start : start + 4096])
        for i, j in _find_candidate_pairs(views, np.flatnonzero(~is_match.repeat(variant_count)), block, min_agreement):
            is_match[i[_compute_correlations(views[i], block[j]) >= threshold] // variant_count] = True
    return is_match


def _expand_orientations(views: np.ndarray) -> np.ndarray:
    """Return [N, 8, 16, 12]: the views after zero to three quarter turns, and then those flipped vertically."""
    terms = (np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) - 0.5).view(complex)
    lookup_tables = [np.packbits((terms * 1j ** (turns * np.arange(4))).view(float) > 0) for turns in range(4)]
    rotated = np.stack([table[views] for table in lookup_tables], 1)
    return np.concatenate([rotated, rotated[:, :, -np.arange(len(RADIAL_TERMS))] ^ IMAGINARY_BITS], 1)


def _estimate_match_threshold(views: np.ndarray) -> float:
    """Return the least correlation of a match. It exceeds MIN_CORRELATION only where all images are much alike."""
    i, j = np.random.default_rng(0).integers(len(views), size=(2, 1000))
    correlations = _compute_correlations(views[i], views[j])
    non_match_correlations = correlations[correlations < MIN_CORRELATION]
    background = np.percentile(non_match_correlations, 90) if len(non_match_correlations) else 0
    return float(np.clip(2.75 * background, MIN_CORRELATION, 0.7))


def _find_candidate_pairs(
    queries: np.ndarray, query_rows: np.ndarray, references: np.ndarray, min_agreement: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices of the queries and references to compare in full, in batches.

    A crop leaves the 96 bits of radial term 0 unchanged, so a copy is among the references that agree best in those.
    """
    query_words = _pack_radial_term_zero(queries)
    reference_words = _pack_radial_term_zero(references)
    for rows in np.array_split(query_rows, 1 + len(query_rows) * len(references) // 2**17):  # fits the CPU's cache
        low, high = np.bitwise_count(query_words[:, rows, None] ^ reference_words[:, None])  # [rows, references] each
        agreement = 2 * np.abs(48 - (low + high).view(np.int8))  # equal minus unequal bits; reversed for a negative
        near_best = np.maximum(min_agreement, agreement.max(1, keepdims=True) - 12)
        pairs = np.flatnonzero(agreement >= near_best)
        for start in range(0, len(pairs), 1024):
            i, j = np.unravel_index(pairs[start : start + 1024], agreement.shape)
            yield rows[i], j


def _pack_radial_term_zero(views: np.ndarray) -> np.ndarray:
    """Return uint64 [2, N]: the first 12 bytes of each view, padded to two words."""
    return np.pad(views[:, 0], [(0, 0), (0, 4)]).view(np.uint64).T.copy()


def _compute_correlations(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the highest correlation over all zooms of each pair of views [pairs, 16, 12]. Equal images give 1.

    Two bits stand for the term +-1 +-i. The correlation at a zoom is the real part of query * conj(reference) * phase.
    """
    query_bits, reference_bits = queries.view(np.uint32), references.view(np.uint32)
    imaginary_mask = np.uint32(0x01010101 * IMAGINARY_BITS)
    reference_times_i = (~reference_bits & imaginary_mask) << 1 | reference_bits >> 1 & imaginary_mask  # -y + xi
    real_parts = _sum_sign_products(query_bits, reference_bits)
    imaginary_parts = _sum_sign_products(query_bits, reference_times_i)
    products = np.concatenate([real_parts, imaginary_parts], 1)
    by_zoom = np.einsum("pk,kz->pz", products, ZOOM_WEIGHTS)  # too small a product for BLAS threads to pay
    return np.abs(by_zoom).max(1) / (8 * math.prod(VIEW_SHAPE))


def _sum_sign_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return [pairs, 16] of equal bits minus unequal bits, for uint32 [pairs, 16, 3]."""
    counts = np.bitwise_count(a ^ b)
    return 96 - 2 * (counts[..., 0] + counts[..., 1] + counts[..., 2]).astype(np.float32)
