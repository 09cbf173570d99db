"""Measure which copies the fingerprints recognise, whether they confuse images, and how long matching takes.

python -m benchmarks.matching DIRECTORY [DIRECTORY ...] --known 600000
"""

import argparse
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import data
from cohort import image_files
from imaging.fingerprints import BYTE_COUNT, compute_fingerprints, match_fingerprints


def compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file)


def crop_centre(image: Image.Image, width_fraction: float, height_fraction: float) -> Image.Image:
    x, y = round(image.width * (1 - width_fraction) / 2), round(image.height * (1 - height_fraction) / 2)
    return compress_jpeg(image.crop((x, y, image.width - x, image.height - y)), 90)


def crop_side(image: Image.Image, side: str, fraction: float) -> Image.Image:
    pixel_count = round(fraction * (image.width if side in ("left", "right") else image.height))
    left, top, right, bottom = (pixel_count * (name == side) for name in ("left", "top", "right", "bottom"))
    return compress_jpeg(ImageOps.crop(image, (left, top, right, bottom)), 90)


TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG quality 70": lambda image: compress_jpeg(image, 70),
    "half size": lambda image: image.resize((image.width // 2, image.height // 2)),
    "resized to 4:3": lambda image: image.resize((image.width, image.width * 3 // 4)),
    "re-windowed": lambda image: image.point(lambda v: min(max((v - 40) * 1.45, 0), 255)),
    "3/4 size, gamma 0.7, JPEG 70": lambda image: compress_jpeg(
        image.resize((image.width * 3 // 4, image.height * 3 // 4)).point(lambda v: 255 * (v / 255) ** 0.7), 70
    ),
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "rotated by 180°": lambda image: image.rotate(180),
    "rotated by 90°": lambda image: image.rotate(90, expand=True),
    "negative": ImageOps.invert,
    "mirrored, cropped to 90%": lambda image: crop_centre(ImageOps.mirror(image), 0.9, 0.9),
    "sides cropped to 80%": lambda image: crop_centre(image, 0.8, 1),
    "cropped to 90%": lambda image: crop_centre(image, 0.9, 0.9),
    "cropped to 80%": lambda image: crop_centre(image, 0.8, 0.8),
    "2% cut off the left": lambda image: crop_side(image, "left", 0.02),
    "4% cut off the right": lambda image: crop_side(image, "right", 0.04),
    "5% cut off the top": lambda image: crop_side(image, "top", 0.05),
    "6% cut off the bottom": lambda image: crop_side(image, "bottom", 0.06),
    "10% cut off the top": lambda image: crop_side(image, "top", 0.1),
    "cropped to 70%": lambda image: crop_centre(image, 0.7, 0.7),
}


def benchmark_recognition(directory: Path, work_directory: Path) -> None:
    paths, _ = image_files.find_images(directory)
    start = time.process_time()
    fingerprints = np.concatenate([compute_fingerprints([data.decode_image(path, 80)]) for path in paths])
    print(f"{directory}: {len(paths):,} images, read and fingerprinted in {time.process_time() - start:.1f} s of CPU")
    sample = np.random.default_rng(0).permutation(paths)[:200]
    for name, transform in TRANSFORMS.items():
        copies = []
        for path in sample:
            transform(Image.fromarray(data.read_image(path).numpy())).save(work_directory / "copy.bmp")
            copies.append(data.decode_image(work_directory / "copy.bmp", 512))
        is_match = match_fingerprints(compute_fingerprints(copies), fingerprints)
        print(f"  {name}: {is_match.sum()} of {len(sample)}")
    matched_paths = set()
    for bit in range(len(paths).bit_length()):  # any two images fall on different sides of one of these splits
        side = (np.arange(len(paths)) >> bit) % 2 == 1
        for held_out in (side, ~side):
            is_match = match_fingerprints(fingerprints[held_out], fingerprints[~held_out])
            matched_paths.update(np.array(paths)[held_out][is_match])
    print("  matched with another file:", *sorted(Path(path).name for path in matched_paths) or ["none"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="*", help="images to copy, and to compare with each other")
    parser.add_argument("--known", type=int, default=20_000, help="random references to time; a fifth as many queries")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        for directory in args.directories:
            benchmark_recognition(directory, Path(work_directory))
    rng = np.random.default_rng(0)
    references = rng.integers(256, size=(args.known, BYTE_COUNT), dtype=np.uint8)
    query_byte_count = compute_fingerprints([]).shape[1]
    queries = rng.integers(256, size=(args.known // 5, query_byte_count), dtype=np.uint8)
    wall, cpu = time.perf_counter(), time.process_time()
    match_fingerprints(queries, references)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{len(queries):,} against {len(references):,}: {wall:.1f} s, {cpu:.1f} s of CPU")


if __name__ == "__main__":
    main()
