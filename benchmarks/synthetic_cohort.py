"""Write a synthetic cohort of distinct images, by default 2544 x 3056 JPEGs of about 1 MB."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

from benchmarks.baseline import LABELS
from benchmarks.timing import measure_command
from cohort import synthetic
from utils.tables import read_table, write_rows, write_table

SIZE = (2544, 3056)


def sample_cohort(scan_count: int) -> tuple[list[dict], list[dict]]:
    """Return scans and events, with about 6.5 scans a patient as in the paper. A smaller cohort is a prefix."""
    rng = np.random.default_rng(0)
    scans: list[dict] = []
    events: list[dict] = []
    while len(scans) < scan_count:
        patient, deteriorates = f"P{len(scans)}", rng.random() < 1 / 3
        times = rng.exponential(30, int(np.ceil(rng.lognormal(1.47, 0.8)))).cumsum()
        for time in times:
            opacity = rng.normal(0.3, 0.2) + 0.3 * deteriorates * np.exp((time - times[-1]) / 100)
            scans.append(dict(path=f"{len(scans)}.jpg", patient_id=patient, time=time, opacity=opacity))
        if deteriorates:
            events.append(dict(patient_id=patient, event="icu", time=times[-1] + 20))
    patients = {scan["patient_id"] for scan in scans[:scan_count]}
    return scans[:scan_count], [event for event in events if event["patient_id"] in patients]


def write_scans(directory: Path, scan_count: int, size: tuple[int, int] = SIZE) -> Path:
    """Write a scans table, and those of its images that do not exist yet."""
    directory.mkdir(exist_ok=True)
    scans, _ = sample_cohort(scan_count)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 9, size[::-1], np.uint8))

    def write_image(index: int) -> None:
        rng, file = np.random.default_rng(index), directory / scans[index]["path"]
        if not file.exists():
            pixels = synthetic.draw_chest(scans[index]["opacity"], rng.normal(size=3), rng, 128)
            image = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
            ImageChops.add(image, noise).save(file, quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_image, range(scan_count)))
    write_rows(directory / "scans.csv", ["path", "patient_id", "time"], scans)
    return directory / "scans.csv"


def write_manifest(directory: Path, scan_count: int, split: str | None = None, size: tuple[int, int] = SIZE) -> Path:
    """With `split`, all scans are in that one, and their labels alternate, so that a few scans have both classes."""
    manifest = directory / f"manifest-{scan_count}-{split}.csv"
    manifest.unlink(missing_ok=True)
    events = sample_cohort(scan_count)[1] or [dict(patient_id="P0", event="icu", time=1000)]  # prepare.py needs one
    write_rows(directory / "events.csv", ["patient_id", "event", "time"], events)
    tables = ["--scans", write_scans(directory, scan_count, size), "--events", directory / "events.csv"]
    measure_command("prepare.py", *tables, "--time-format", "hours", "--out", manifest)
    if split:
        columns = read_table(manifest, ["split"]).columns
        columns |= dict.fromkeys(LABELS, [str(row % 2) for row in range(scan_count)])
        write_table(manifest, columns | {"split": [split] * scan_count})
    return manifest
