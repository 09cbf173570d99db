"""Find the chest images in a directory, and read a scans table from their DICOM headers."""

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

import data
from cohort.labels import OTHER_MODALITIES, is_lateral, is_radiograph_modality
from utils.cli import InputError
from utils.tables import Table, to_snake_case

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".jp2", ".webp")
CHEST = re.compile(r"CHEST|RAX|TORACE|THORACIC STRUCTURE|PECHO|LUNG|PULM|HEART|CXR")  # THORAX, TÒRAX and T?RAX
OTHER_PARTS = re.compile(  # DICOM's terms, then the most common ones in Spanish, German and French
    r"\b(ABD|ABDOM\w+|KUB|PELVIS|HIP|FEMUR|THIGH|KNEE|PATELLA|TIBIA|FIBULA|LEG|CALF|ANKLE|CALCANEUS|FOOT|FEET|TOE"
    r"|SHOULDER|SCAPULA|CLAVICLE|HUMERUS|ELBOW|(FORE)?ARM|RADIUS|ULNA|WRIST|HAND|FINGER|THUMB|EXTREMITY|\w*JOINT"
    r"|SKULL|HEAD|BRAIN|FACE|JAW|MANDIBLE|MAXILLA|ORBIT|SINUS|NECK|[CTLS]*SPINE|SACRUM|COCCYX|BREAST|KIDNEY|BLADDER"
    r"|COLUMNA|CADERA|RODILLA|TOBILLO|PIE|HOMBRO|CODO|MANO|CRANEO|[HBL]WS|BECKEN|KNIE|SCHULTER|RACHIS|BASSIN|GENOU)S?\b"
)
SCREENSHOT = re.compile(r"SCREEN ?(SAVE|SHOT|CAP)|(?<!LOW )DOSE|REPORT|DOCUMENT|(EXAM|PATIENT) PROTOCOL")
NOT_IMAGES = "not images"
UTC_OFFSET = re.compile(r"[+-]\d{4}$")
TIMESTAMP = re.compile(r"(?P<day>\d{8})(?P<clock>[\d.]*)(?P<offset>[+-]\d{4})?")
PLACEHOLDER_DATE = re.compile(r"0|1[0-8]|19000101|19700101|2999|[3-9]")  # matched as a prefix
MAX_STUDY_DURATION = timedelta(days=2)
# The image cache's files, as paths below the directory that holds its .image-cache marker.
CACHE_ENTRY = re.compile(r"\.[^/]*$|\d+px/(\.|[0-9a-f]{2}/(\.|[0-9a-f]{24}[_-])|fingerprints/|features-)")


def find_images(directory: str | Path) -> tuple[list[str], Counter[str]]:
    """Return the sorted chest images at any depth below `directory`, and the number of skipped files by reason."""
    images: dict[str, str] = {}  # by SOPInstanceUID, or else by path
    skipped = Counter[str]()
    for path in tqdm(sorted(_walk_files(directory)), "headers", leave=False, disable=None):
        reason, instance = _inspect_file(path)
        if reason or images.setdefault(instance or path, path) != path:
            skipped[reason or "second copies"] += 1
    if not images:
        raise InputError(f"{directory}: no images here; {describe_skipped_files(skipped)}")
    return list(images.values()), skipped


def describe_skipped_files(skipped: Counter[str]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.most_common())
    return f"{skipped.total():,} other files skipped" + (f" ({reasons})" if reasons else "")


def is_radiograph(path: str) -> bool:
    """Return whether `path` is a raster image or a DICOM radiograph. A corrupt one is, so that decoding reports it."""
    return _inspect_file(path)[0] not in (NOT_IMAGES, OTHER_MODALITIES)


def _walk_files(directory: str | Path) -> Iterator[str]:
    def raise_error(error: OSError) -> None:
        raise error

    visited = set()
    cache_roots = []
    for root, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        if os.path.realpath(root) in visited:
            subdirectories.clear()
            continue
        visited.add(os.path.realpath(root))
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if ".image-cache" in names:
            cache_roots.append(os.path.join(root, ""))
        for path in (os.path.join(root, name) for name in names):
            if not any(path.startswith(cache) and CACHE_ENTRY.match(path, len(cache)) for cache in cache_roots):
                yield path


def _inspect_file(path: str) -> tuple[str, str]:
    """Return the reason to skip a file, or '' for a chest image; and its SOPInstanceUID, if it has one."""
    name = os.path.basename(path).lower()
    if name.startswith("."):
        return NOT_IMAGES, ""
    if name.endswith(SUFFIXES):
        return "", ""
    dicom = True  # so that a file that cannot be opened is kept, and reported by the decoder
    try:
        with warnings.catch_warnings(action="ignore"):
            if dicom := data.is_dicom(path):
                header = data.read_dicom_header(path)
                return _get_skip_reason(header), str(header.get("SOPInstanceUID") or "")
            Image.open(path, formats=data.FORMATS).close()
    except data.DataError as error:  # pydicom is not installed
        raise InputError(str(error)) from None
    except Exception as error:
        if not (dicom or name.endswith(".dcm") or isinstance(error, Image.DecompressionBombError)):
            return NOT_IMAGES, ""
    return "", ""


def _join_fields(header: Any, *names: str) -> str:
    """Join these DICOM fields in upper case. A code sequence contributes each CodeMeaning."""
    values = [header.get(name) or "" for name in names if not name.endswith("Sequence")]
    codes = [code for name in names if name.endswith("Sequence") for code in header.get(name) or ()]
    values += [code.get("CodeMeaning") or "" for code in codes]
    return re.sub(r"[\W_]+", " ", " ".join(map(str, values))).strip().upper()


def _get_skip_reason(header: Any) -> str:
    """Blank fields are accepted: many chest images record neither a body part nor a view."""
    sop_class = header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")  # survives truncation
    class_name = getattr(sop_class, "name", "")
    if "Rows" not in header and "Image" not in class_name:
        return NOT_IMAGES
    if not is_radiograph_modality(_join_fields(header, "Modality")):
        return OTHER_MODALITIES
    if SCREENSHOT.search(_join_fields(header, "ImageType", "SeriesDescription")):
        return "screenshots"
    if "For Processing" in class_name or _join_fields(header, "PresentationIntentType") == "FOR PROCESSING":
        return "unprocessed images"
    if re.search(r"OBLIQUE|^[LR][ALP]O$", _join_fields(header, "ViewPosition", "ViewCodeSequence")):
        return "oblique views"
    for names in (["BodyPartExamined", "AnatomicRegionSequence"], ["SeriesDescription"], ["StudyDescription"]):
        if CHEST.search(text := _join_fields(header, *names)):
            break
        if OTHER_PARTS.search(text):
            return "of other body parts"
    return ""


def read_dicom_table(
    directory: Path, columns: Sequence[str] = (), skip_invalid: bool = False
) -> tuple[Table, list[str]]:
    """Return a scans table from DICOM headers, with those of `columns` that are an age or a sex, and the messages.

    With `skip_invalid`, a file with an invalid header is skipped, and has a message of the form 'PATH: reason'.
    """
    root = directory if directory.is_dir() else directory.parent  # one file is a table of one row
    paths, skipped = find_images(directory) if directory.is_dir() else ([str(directory)], Counter[str]())
    readers = {"patient_id": lambda header: _get_text(header, "PatientID"), "time": _get_time, "view": _get_view}
    for name in columns:
        field = to_snake_case(name).removeprefix("patient").strip("_")
        if reader := {"age": _get_age, "sex": _get_sex, "gender": _get_sex}.get(field):
            readers[name] = reader
    rows = []
    errors = []
    issuers: dict[str, dict[str, str]] = defaultdict(dict)  # for each patient id, one file of each issuer
    for path in tqdm(paths, "headers", leave=False, disable=None):
        if not data.is_dicom(path) and not path.lower().endswith(".dcm"):
            skipped["images that are not DICOM"] += 1
            continue
        try:
            with warnings.catch_warnings(action="ignore"):  # they can quote header fields
                header = data.read_dicom_header(path)
                row = {name: read(header) for name, read in readers.items()}
                if issuer := _get_text(header, "IssuerOfPatientID").casefold():
                    issuers[row["patient_id"]][issuer] = path
            if not row["patient_id"]:
                raise InputError("no readable PatientID")
            rows.append({"scan_id": os.path.relpath(path, root), "path": os.path.abspath(path)} | row)
        except Exception as error:  # pydicom raises many exception types, whose messages can quote header fields
            errors.append(f"{path}: {error if isinstance(error, InputError) else 'no readable PatientID or date'}")
    if not rows or (errors and not skip_invalid):
        listed = "\n  ".join(errors or ["no DICOM images"])
        raise InputError(f"{directory}: remove these files, or give a table in place of the directory:\n  {listed}")
    for files in issuers.values():
        if len(files) > 1:
            hint = "they may be different people, so give a table with an id for each person"
            listed = " and ".join(files.values())
            raise InputError(f"{listed} have one PatientID under different IssuerOfPatientID; {hint}")
    print(f"{len(rows):,} DICOM images in {directory}; {describe_skipped_files(skipped)}")
    cells = {name: [row[name] for row in rows] for name in rows[0]}
    if any(len(time) > 8 and not UTC_OFFSET.search(time) for time in cells["time"]):  # use the local clock for all
        cells["time"] = [UTC_OFFSET.sub("", time) for time in cells["time"]]
    return Table(directory, cells, excluded=skipped), errors


def _get_text(header: Any, name: str) -> str:
    return str(header.get(name) or "").strip()


def _get_age(header: Any) -> str:
    """Return whole years from PatientAge, such as 061Y, or else from the birth date; '' if neither gives them."""
    age = re.fullmatch(r"(\d{1,3}) ?([DWMY]?)", _get_text(header, "PatientAge").upper())
    if age and int(age[1]):  # de-identification writes 000Y
        return str(int(age[1]) // {"D": 365, "W": 52, "M": 12}.get(age[2], 1))
    birth = re.sub(r"\D", "", _get_text(header, "PatientBirthDate"))
    day = _get_time(header)[:8]
    is_valid = len(birth) == 8 and "19010101" < birth <= day  # earlier dates are placeholders
    return str((int(day) - int(birth)) // 10000) if is_valid else ""


def _get_sex(header: Any) -> str:
    sex = _get_text(header, "PatientSex").upper()
    return sex[0] if sex in ("M", "F", "MALE", "FEMALE") else ""


def _get_view(header: Any) -> str:
    """Return ViewPosition, unless a description indicates a lateral view. Free text is never copied."""
    position = _get_text(header, "ViewPosition")
    descriptions = [_join_fields(header, name) for name in ("ViewCodeSequence", "SeriesDescription")]
    return "LATERAL" if is_lateral(descriptions).any() and not is_lateral([position]).any() else position


def _get_time(header: Any) -> str:
    """Return the acquisition time or its closest substitute, with any UTC offset; '' if there is none."""
    timestamps = {"AcquisitionDateTime": _get_text(header, "AcquisitionDateTime")}
    for source in ("Acquisition", "Content", "Series", "Study"):
        day = re.sub(r"\D", "", _get_text(header, f"{source}Date"))
        timestamps[f"{source}Date"] = day and day + _get_text(header, f"{source}Time").replace(":", "")
    matches = {tag: match for tag, text in timestamps.items() if (match := TIMESTAMP.fullmatch(text))}
    matches = {tag: match for tag, match in matches.items() if not PLACEHOLDER_DATE.match(match["day"])}
    # De-identification may shift dates to 1900 or 1901. Beside a later date, they are placeholders.
    matches = {tag: match for tag, match in matches.items() if match["day"] >= "1902"} or matches
    if not matches:
        return ""

    tags = list(matches)
    day = matches[tags[0]]["day"]
    if abs(date.fromisoformat(day) - date.fromisoformat(matches[tags[-1]]["day"])) > MAX_STUDY_DURATION:
        raise InputError(f"{tags[0]} and {tags[-1]} differ by more than {MAX_STUDY_DURATION.days} days")
    timed = [match for match in matches.values() if match["day"] == day and len(match["clock"]) >= 4]
    if not timed:
        return day
    best = min(timed, key=lambda match: not match["clock"].strip("0."))  # 000000 is often a placeholder
    return day + best["clock"] + (best["offset"] or _get_text(header, "TimezoneOffsetFromUTC"))
