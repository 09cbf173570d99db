"""Generate a cohort of chest-like phantoms, whose risk depends on lung opacity and on its trend."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from utils.tables import write_rows


def draw_chest(opacity: float, anatomy: np.ndarray, rng: np.random.Generator, side: int = 96) -> np.ndarray:
    """Return an image. `opacity` in 0..1 fills the lungs from their bases up; `anatomy` is three numbers near 0."""
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j] + rng.normal(0, 0.02, (2, 1, 1))
    x, y = x / (1 + 0.05 * anatomy[0]), y / (1 + 0.04 * anatomy[1])

    def draw_ellipse(dx: np.ndarray, dy: np.ndarray, width: float, height: float) -> np.ndarray:
        return (1 - np.tanh(8 * (np.hypot(dx / width, dy / height) - 1))) / 2

    heart = draw_ellipse(x - 0.1, y - 0.3, 0.28 + 0.03 * anatomy[2], 0.26)
    lungs = draw_ellipse(np.abs(x) - 0.4, y + 0.05, 0.3, 0.65) * (1 - heart)
    ribs = np.maximum(0, np.sin(24 * (y - 0.5 * x**2))) * 0.08
    coarse = Image.fromarray(rng.random((12, 12), np.float32))
    patches = np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))
    filled = (1 + np.tanh(4 * (y - 0.7 + 1.4 * opacity))) / 2 * (0.7 + 0.4 * patches)
    image = 0.65 * draw_ellipse(x, y - 0.3, 0.9, 1.3) + 0.2 * np.exp(-((x / 0.09) ** 2)) + 0.1 * heart
    image += lungs * (ribs - 0.5 * (1 - filled)) + rng.normal(0.05, 0.015, image.shape)
    return (255 * (image * rng.uniform(0.85, 1.05)).clip(0, 1)).astype(np.uint8)


def write_cohort(directory: Path, patients: int, seed: int) -> None:
    """Write scans.csv, events.csv and images/. Patients are scanned about daily until discharge or deterioration."""
    rng = np.random.default_rng(seed)
    (directory / "images").mkdir(parents=True, exist_ok=True)
    scans: list[dict[str, Any]] = []
    events = []
    for patient in (f"P{i:04}" for i in range(patients)):
        arrival = datetime(2020, 3, 1) + timedelta(minutes=int(rng.integers(90 * 24 * 60)))
        anatomy = rng.normal(size=3)
        clinical = dict(age=int(rng.integers(30, 90)), sex=rng.choice(["F", "M"]))
        hours = np.arange(24 * 9)
        trend = rng.normal(0, 0.08)  # opacity gained in a day
        opacity = (rng.uniform(0.1, 0.8) + trend * hours / 24).clip(0, 1)

        hazard = np.exp(-9 + 2.5 * opacity + 28 * trend) * (hours > 60)
        icu_hour = np.append(np.flatnonzero(rng.random(len(hours)) < hazard), np.inf)[0]
        event_hours: dict[str, Any] = {"discharge": len(hours)} if np.isinf(icu_hour) else {"icu": icu_hour}
        for event, probability, delay in (("intubation", 0.6, 8), ("mortality", 0.35, 60)):
            if "icu" in event_hours and rng.random() < probability:
                event_hours[event] = max(event_hours.values()) + rng.exponential(delay)
        if (opacity > 0.7).any():
            onset = np.argmax(opacity > 0.7) + rng.exponential(24)
            if onset < max(event_hours.values()):
                event_hours["oxygen"] = onset
        for event, t in event_hours.items():
            events.append(dict(patient_id=patient, event=event, time=_format_time(arrival, t)))

        times = np.append(0, rng.integers(14, 30, rng.integers(2, 6)).cumsum())
        for i, t in enumerate(times[times < icu_hour]):
            path = f"images/{patient}-{i}.png"
            Image.fromarray(draw_chest(opacity[t], anatomy, rng)).save(directory / path, compress_level=1)
            scans.append(dict(path=path, patient_id=patient, time=_format_time(arrival, t), **clinical))
    write_rows(directory / "scans.csv", list(scans[0]), scans)
    write_rows(directory / "events.csv", list(events[0]), events)


def _format_time(arrival: datetime, hours: float) -> str:
    return (arrival + timedelta(hours=float(hours))).isoformat(" ", "minutes")
