"""Draw heatmaps over their images, all on one diverging scale, and write them as PNG files with an index."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

import data
from utils.cli import InputError
from utils.files import OutputDirectory
from utils.tables import write_table

SIDE, CAPTION_HEIGHT, LEGEND_HEIGHT = 384, 36, 48  # pixels
COLUMN_COUNT, PANELS_PER_FILE = 4, 24
INDEX_FILE = "index.csv"
RAISING_COLOUR, LOWERING_COLOUR, MAX_OPACITY = np.array([255, 40, 0]), np.array([0, 110, 255]), 0.6


class ScoredScan(NamedTuple):
    row: int
    path: str
    risk: float
    cells: np.ndarray  # each one's contribution to the logit


def blend_heatmap(grey: np.ndarray, strength: np.ndarray) -> Image.Image:
    """Tint `grey` [H, W] red where `strength` is positive and blue where it is negative, fully at 1 and -1."""
    opacity = MAX_OPACITY * np.abs(strength).clip(max=1)[..., None]
    colour = np.where(strength[..., None] > 0, RAISING_COLOUR, LOWERING_COLOUR)
    return Image.fromarray((grey[..., None] * (1 - opacity) + colour * opacity).round().astype(np.uint8))


def draw_panel(scan: ScoredScan, limit: float, caption: str) -> Image.Image:
    grey = ImageOps.contain(Image.fromarray(data.read_image(scan.path).numpy()), (SIDE, SIDE))
    strength = Image.fromarray(scan.cells / np.float32(limit)).resize(grey.size, Image.Resampling.BICUBIC)
    result = Image.new("RGB", (SIDE, SIDE + CAPTION_HEIGHT))
    corner = ((SIDE - grey.width) // 2, (SIDE - grey.height) // 2)
    result.paste(blend_heatmap(np.asarray(grey), np.asarray(strength)), corner)
    caption_centre = (SIDE / 2, SIDE + CAPTION_HEIGHT / 2)
    ImageDraw.Draw(result).text(caption_centre, caption, "white", ImageFont.load_default(18), "mm")
    return result


def draw_colour_bar(limit: float) -> Image.Image:
    result, strength = Image.new("RGB", (SIDE, LEGEND_HEIGHT)), np.tile(np.linspace(-1, 1, SIDE - 32), (14, 1))
    result.paste(blend_heatmap(np.full(strength.shape, 128), strength), (16, 4))
    draw, font = ImageDraw.Draw(result), ImageFont.load_default(13)
    draw.text((16, 32), f"{-limit:.2g}", "white", font, "lm")
    draw.text((SIDE / 2, 32), "What a cell adds to the logit", "white", font, "mm")
    draw.text((SIDE - 16, 32), f"{limit:+.2g}", "white", font, "rm")
    return result


def draw_sheet(panels: list[Image.Image], limit: float) -> Image.Image:
    width, height = panels[0].size
    rows = math.ceil(len(panels) / COLUMN_COUNT)
    result = Image.new("RGB", (width * min(len(panels), COLUMN_COUNT), height * rows + LEGEND_HEIGHT))
    for i, image in enumerate(panels):
        result.paste(image, (width * (i % COLUMN_COUNT), height * (i // COLUMN_COUNT)))
    result.paste(draw_colour_bar(limit), ((result.width - SIDE) // 2, height * rows))
    return result


def make_file_name(name: str, used_stems: set[str]) -> str:
    """An id is not a safe file name. This keeps its letters, in any script, and avoids `used_stems`."""
    base = re.sub(r"[^\w-]+", "_", name).encode()[-150:].decode(errors="ignore")
    stem, number = base, 1
    while stem.casefold() in used_stems:
        number += 1
        stem = f"{base}.{number}"
    used_stems.add(stem.casefold())
    return f"{stem}.png"


def plan_files(names: Iterable[str]) -> dict[str, tuple[str, int]]:
    """Return for each file name whose scans it shows and the index of the first, given each scan's name."""
    used_stems: set[str] = set()
    return {
        make_file_name(name, used_stems): (name, start)
        for name, scan_count in sorted(Counter(names).items())
        for start in range(0, scan_count, PANELS_PER_FILE)
    }


def check_outputs(output_directory: Path, names: Iterable[str], protected_paths: Iterable[str | Path | None]) -> None:
    """Reject heatmaps for these `names` if they would replace a protected path, or anything but earlier heatmaps."""
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"--heatmaps {output_directory} is a file; choose a directory")
    protected, file_names = (
        {os.path.realpath(path) for path in protected_paths if path},
        [*plan_files(names), INDEX_FILE],
    )
    for file in (output_directory / name for name in file_names):
        if os.path.realpath(file) in protected:
            raise InputError(f"--heatmaps would replace {file}, which this command uses; choose another directory")
    OutputDirectory(output_directory, "heatmap").check_replaceable(file_names)


def write_heatmaps(
    output_directory: Path, scans: Iterable[ScoredScan], names: Sequence[str], hours: np.ndarray | None, label: str
) -> None:
    """Write a PNG for each name: one scan, or a patient's scans in order with the risk after each (Figure 4)."""
    scans = sorted(scans, key=lambda scan: 0 if hours is None else np.nan_to_num(hours[scan.row], nan=np.inf))
    limit = float(np.percentile(np.abs([scan.cells for scan in scans]), 99)) or 1
    groups = defaultdict(list)
    for scan in scans:
        groups[names[scan.row]].append(scan)
    files = plan_files(names[scan.row] for scan in scans)
    with OutputDirectory(output_directory, "heatmap").replace_files(delete_stale=False) as staging:
        for file_name, (name, start) in files.items():
            panels = []
            for scan in groups[name][start : start + PANELS_PER_FILE]:
                time_text = "" if hours is None or np.isnan(hours[scan.row]) else f"{hours[scan.row]:,.0f} h     "
                panels.append(draw_panel(scan, limit, f"{time_text}{label}: {scan.risk:.1%}"))
            draw_sheet(panels, limit).save(staging / file_name, compress_level=1)
        write_table(staging / INDEX_FILE, {"file": list(files), "id": [name for name, _ in files.values()]})
