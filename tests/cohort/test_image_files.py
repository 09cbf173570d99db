import shutil

import pytest
from dicom_files import make_pixels, save_dicom
from export_tables import EVENTS, join_cells, run_prepare
from PIL import Image
from pydicom import Dataset, uid

from cohort.image_files import find_images, read_dicom_table
from cohort.labels import is_lateral
from imaging.cache import CachedImages
from utils.cli import InputError


def write_dicom(path, **fields):
    return save_dicom(path, make_pixels(), **dict(PatientID="007", StudyDate="20200314", StudyTime="0830") | fields)


def make_code_sequence(meaning):
    item = Dataset()
    item.CodeMeaning = meaning
    return [item]


CHEST_HEADERS = [
    {},
    dict(BodyPartExamined="", ViewPosition="", Modality=""),
    dict(BodyPartExamined="PORT CHEST", PresentationIntentType="FOR PRESENTATION", Modality="DX"),
    dict(BodyPartExamined="THORAX", StudyDescription="Knee"),
    dict(AnatomicRegionSequence=make_code_sequence("Thoracic structure")),
    dict(SpecificCharacterSet="ISO_IR 100", SeriesDescription="Tòrax AP", StudyDescription="Abdomen"),
    *(dict(BodyPartExamined=part) for part in ("TÒRAX", "T?RAX", "Pecho", "PORTABLE", "BRUSTKORB")),
    dict(SeriesDescription="Low dose chest and abdomen"),
    dict(SeriesDescription="Chest AP", StudyDescription="Trauma: pelvis"),
    dict(SOPClassUID=uid.SecondaryCaptureImageStorage, ImageType=["DERIVED", "SECONDARY"], Modality="OT"),
]
SKIPPED_HEADERS = [
    *(("of other body parts", dict(BodyPartExamined=part)) for part in ("KNEE", "LSSPINE", "ABDOMENPELVIS", "Rodilla")),
    ("of other body parts", dict(BodyPartExamined="PORTABLE", SeriesDescription="Abdomen")),
    ("of other body parts", dict(AnatomicRegionSequence=make_code_sequence("Thoracic spine"))),
    ("of other body parts", dict(SeriesDescription="XR_left_wrist")),
    ("of other body parts", dict(SeriesDescription="AP", StudyDescription="Both hips")),
    ("screenshots", dict(BodyPartExamined="CHEST", ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])),
    ("screenshots", dict(SeriesDescription="Dose Report")),
    ("unprocessed images", dict(PresentationIntentType="FOR PROCESSING")),
    ("unprocessed images", dict(SOPClassUID=uid.DigitalXRayImageStorageForProcessing)),
    ("oblique views", dict(ViewPosition="RLO")),
    ("of other modalities", dict(Modality="IO")),
]


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize("fields", CHEST_HEADERS, ids=str)
def test_read_dicom_table_lists_chest_images(fields, tmp_path):
    path = write_dicom(tmp_path / "IM1", **fields)
    row = dict(scan_id="IM1", path=str(path), patient_id="007", time="202003140830", view="")
    assert read_dicom_table(tmp_path)[0].columns == {name: [value] for name, value in row.items()}


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize(("reason", "fields"), SKIPPED_HEADERS, ids=str)
def test_non_chest_dicom_is_skipped_and_counted(reason, fields, tmp_path, capsys):
    write_dicom(tmp_path / "a", **fields)
    chest = write_dicom(tmp_path / "b")
    assert find_images(tmp_path) == ([str(chest)], {reason: 1})
    assert read_dicom_table(tmp_path)[0]["scan_id"] == ["b"]
    assert f"skipped (1 {reason})" in capsys.readouterr().out


def test_duplicate_instances_and_non_dicom_images_are_counted(tmp_path, capsys):
    shutil.copy(write_dicom(tmp_path / "a"), tmp_path / "b")
    shutil.copy(tmp_path / "a", tmp_path / "c")
    Image.fromarray(make_pixels()).save(tmp_path / "preview.jpg")
    assert read_dicom_table(tmp_path)[0]["scan_id"] == ["a"]
    assert "3 other files skipped (2 second copies, 1 images that are not DICOM)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "view"),
    [
        (dict(ViewPosition="LL", SeriesDescription="Lateral"), "LL"),
        (dict(SeriesDescription="W Chest Lat. of Mr Secret"), "LATERAL"),
        (dict(ViewCodeSequence=make_code_sequence("left lateral")), "LATERAL"),
        (dict(ViewPosition="LLAT"), "LLAT"),
        (dict(SeriesDescription="Swimmers"), "LATERAL"),
        (dict(ViewPosition="AP", SeriesDescription="Chest LL"), "LATERAL"),
        (dict(ViewPosition="PA", SeriesDescription="CHEST (PA AND LAT)"), "PA"),
        (dict(SeriesDescription="Bilateral infiltrates", StudyDescription="Chest lateral"), ""),
    ],
)
def test_lateral_views_are_kept_and_marked(fields, view, tmp_path):
    write_dicom(tmp_path / "a", **fields)
    views = read_dicom_table(tmp_path)[0]["view"]
    assert views == [view] and is_lateral(views).tolist() == [view.startswith("L")]


@pytest.mark.parametrize(
    ("fields", "time"),
    [
        (dict(ContentDate="19000101", ContentTime="000000"), "202003140830"),
        (dict(AcquisitionDateTime="19700101010000", SeriesDate="99991231"), "202003140830"),
        (dict(AcquisitionDate="20200314", AcquisitionTime="000000"), "202003140830"),
        (dict(AcquisitionDateTime="20200315001500+0100"), "20200315001500+0100"),
        (dict(AcquisitionDate="19010101"), "202003140830"),
        (dict(StudyDate="19000101"), ""),
        (dict(ContentDate="21800506", StudyDate="19000101"), "21800506"),
    ],
)
def test_dicom_time_skips_placeholders(fields, time, tmp_path):
    write_dicom(tmp_path / "a", **fields)
    assert read_dicom_table(tmp_path)[0]["time"] == [time]


def test_one_patient_id_under_two_issuers_is_rejected(tmp_path):
    write_dicom(tmp_path / "a", IssuerOfPatientID="NORTH")
    write_dicom(tmp_path / "b")
    write_dicom(tmp_path / "c", IssuerOfPatientID="SOUTH", PatientID="008")
    assert read_dicom_table(tmp_path)[0]["patient_id"] == ["007", "007", "008"]
    write_dicom(tmp_path / "d", IssuerOfPatientID="SOUTH")
    with pytest.raises(InputError, match="/a and .*/d have one PatientID under different IssuerOfPatientID"):
        read_dicom_table(tmp_path)


def test_read_dicom_table_rejects_incomplete_headers(tmp_path):
    write_dicom(tmp_path / "knee", BodyPartExamined="KNEE")
    with pytest.raises(InputError, match="no images here.*1 of other body parts"):
        read_dicom_table(tmp_path)
    write_dicom(tmp_path / "a", PatientID="")
    write_dicom(tmp_path / "b", AcquisitionDate="20100101")
    with pytest.raises(InputError, match="a: no readable PatientID\n.*b: AcquisitionDate and StudyDate differ"):
        read_dicom_table(tmp_path)


def test_an_invalid_header_is_skipped_only_on_request(tmp_path):
    write_dicom(tmp_path / "a")
    invalid = write_dicom(tmp_path / "b", AcquisitionDate="20100101")
    table, messages = read_dicom_table(tmp_path, skip_invalid=True)
    assert table["scan_id"] == ["a"]
    assert messages == [f"{invalid}: AcquisitionDate and StudyDate differ by more than 2 days"]
    with pytest.raises(InputError) as error:
        read_dicom_table(tmp_path)
    assert "--scans" not in str(error.value)


@pytest.mark.parametrize(
    "fields, age, sex",
    [
        (dict(PatientAge="061Y", PatientBirthDate="19500101", PatientSex="F"), "61", "F"),
        (dict(PatientAge="030M", PatientSex="M"), "2", "M"),
        (dict(PatientAge="000Y", PatientBirthDate="19500315", PatientSex="O"), "69", ""),
        (dict(PatientBirthDate="19500314"), "70", ""),
        (dict(PatientBirthDate="19000101"), "", ""),
        (dict(PatientBirthDate="19500314", StudyDate=""), "", ""),
    ],
)
def test_age_and_sex_are_read_only_on_request(tmp_path, fields, age, sex):
    write_dicom(tmp_path / "a", **fields)
    table, _ = read_dicom_table(tmp_path, ["Age", "patient_sex", "crp"])
    assert (table["age"], table["patient_sex"], "crp" in table) == ([age], [sex], False)
    assert read_dicom_table(tmp_path / "a", ["Age", "patient_sex"])[0].columns == table.columns
    assert "age" not in read_dicom_table(tmp_path)[0]


def prepare_dicom(directory, headers, events=None, patients="patient_id,icu|007,yes"):
    (directory / "pacs").mkdir(exist_ok=True)
    for i, fields in enumerate(headers):
        write_dicom(directory / "pacs" / f"IM{i}", **fields)
    return run_prepare(directory, None, events, "--scans", directory / "pacs", patients=None if events else patients)


def test_shifted_dates_give_hours(tmp_path):
    rows = prepare_dicom(tmp_path, [dict(StudyDate="19010101"), dict(StudyDate="19010103")])
    assert join_cells(rows, "hours", "icu_ever") == ["0 1", "48 1"]


def test_blank_dates_give_scans_without_times(tmp_path):
    (row,) = prepare_dicom(tmp_path, [dict(StudyDate="", StudyTime="")])
    assert "hours" not in row and join_cells([row], "icu_96h", "icu_ever") == ["? 1"]


@pytest.mark.parametrize("time, label", [("08:00+01:00", "1"), ("07:30Z", "0"), ("08:00", "1"), ("08:30", "0")])
def test_utc_offset_compares_with_zoned_and_local_events(tmp_path, time, label):
    rows = prepare_dicom(
        tmp_path, [dict(AcquisitionDateTime="20200314080000+0100")], EVENTS + f"007,icu,2020-03-15 {time}"
    )
    assert join_cells(rows, "icu_24h") == [label]


def test_utc_offsets_order_scans_across_a_clock_change(tmp_path):
    headers = [
        dict(StudyDate="20201025", AcquisitionDateTime="20201025023000+0200"),
        dict(StudyDate="20201025", StudyTime="021500", TimezoneOffsetFromUTC="+0100"),
    ]
    assert join_cells(prepare_dicom(tmp_path, headers, EVENTS + "007,icu,2020-10-25 20:00"), "hours") == ["0", "0.75"]


def test_skipped_files_are_counted_in_the_manifest(tmp_path):
    (row,) = prepare_dicom(tmp_path, [{}, dict(Modality="CT")])
    assert row["excluded_source_rows"] == '{"of other modalities": 1}'


def test_a_second_series_of_an_exposure_is_counted(tmp_path, capsys):
    headers = [
        dict(StudyTime="083055", ViewPosition="AP"),
        dict(StudyTime="083058", ViewPosition="LL"),
        dict(StudyTime="083102", SeriesDescription="Edge enhanced"),
        dict(StudyTime="084000"),
        dict(StudyTime="084000", PatientID="008"),
        dict(StudyTime="084000", PatientID="008"),
        *[dict(StudyDate="20200315", StudyTime="")] * 2,
    ]
    assert len(prepare_dicom(tmp_path, headers)) == 8
    assert "\n2 pairs of scans" in capsys.readouterr().out


def test_an_image_cache_hides_only_its_entries(tmp_path):
    paths = [tmp_path / name for name in ("16px/00/c.png", "a.png", "images/b.png")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_pixels()).save(path)
    CachedImages([str(paths[1])], tmp_path, 16)
    assert find_images(tmp_path) == (list(map(str, paths)), {})
