"""Run prepare.py on small tables that are given as text, with | for a line end."""

import re

from helpers import read_rows, run_script

SCANS, EVENTS = "path,patient_id,time|", "patient_id,event,time|"


def run_prepare(directory, scans, events, *flags, patients=None, runner=run_script):
    """Return the manifest's rows, or the message with `runner=get_error_message`. Numeric times default to hours."""
    files = ["--out", directory / "m.csv"]
    for name, text in (("scans", scans), ("events", events), ("patients", patients)):
        if text:
            (directory / f"{name}.csv").write_text(text.replace("|", "\n"))
            files += [f"--{name}", directory / f"{name}.csv"]
    if (
        "--time-format" not in flags
        and scans
        and re.search(r"^path,patient_id,time[^|]*\|[^,]*,[^,]*,[\d.]+([,|]|$)", scans)
    ):
        files += ["--time-format", "hours"]
    return runner("prepare", *files, *flags) or read_rows(directory / "m.csv")


def join_cells(rows, *names):
    """Return for each row the named cells as one text, with ? for a blank."""
    return [" ".join(row[name] or "?" for name in names) for row in rows]
