"""Pin the strings that manifests and models store. A rename in the code must not change them."""

import numpy as np
from export_tables import EVENTS, run_prepare

from cohort import clinical, labels
from utils.tables import Table


def test_exclusion_reasons():
    assert labels.EXCLUSION_REASONS[:7] == (
        "lateral view",
        "outside any hospital stay",
        "after death",
        "at or after the first adverse event",
        "on the same day as an adverse event, in unknown order",
        "an adverse event has no time",
        "not from the emergency department",
    )


def test_manifest_header(tmp_path):
    scans = "path,patient_id,time,ed,age|a,1,2020-03-14,1,61|b,2,2020-03-14,1,48"
    rows = run_prepare(tmp_path, scans, EVENTS + "1,icu,2020-03-15", patients="patient_id,death|1,yes|2,no")
    events, windows = "icu intubation mortality any oxygen".split(), "24h 48h 72h 96h ever".split()
    assert list(rows[0]) == [
        *"scan_id patient_id path hours split fold sip orp mip".split(),
        *(f"{event}_{window}" for event in events for window in windows),
        *"left_out order_unknown ed age".split(),
        *(f"{event}_observed_hours" for event in events),
    ]


def test_clinical_column_keys():
    table = Table("m.csv", {"patient_id": list("abcd"), "age": ["50", "50", "50", ""], "view": ["AP"] * 4})
    assert clinical.describe_columns(table, ["age", "view"], np.arange(4)) == [
        {"name": "age", "range": [50, 50], "missing": 0.25},
        {"name": "view", "categories": ["ap"], "missing": 0},
    ]
