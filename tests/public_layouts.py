"""Write small directories in the layouts of the public data sets."""

import gzip
from datetime import datetime, timedelta

from dicom_files import make_pixels
from helpers import write_rows
from PIL import Image

FINDINGS = (
    "No Finding,Enlarged Cardiomediastinum,Cardiomegaly,Lung Opacity,Lung Lesion,Edema,Consolidation,Pneumonia,"
    "Atelectasis,Pneumothorax,Pleural Effusion,Pleural Other,Fracture,Support Devices"
).split(",")


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_pixels(seed)).save(path)


def make_findings(i, order=list):
    return dict.fromkeys(order(FINDINGS), "") | {"Edema": ["1.0", "0.0", "-1.0", ""][i % 4]}


def write_mimic_layout(root):
    ids = [dict(dicom_id=f"d{i}", subject_id=10000030 + i // 2, study_id=50414260 + i) for i in range(16)]
    for i, row in enumerate(ids):
        write_image(root / f"files/p10/p{row['subject_id']}/s{row['study_id']}/d{i}.jpg", i)
    acquisitions = [dict(StudyDate=21800506, StudyTime=80556.875), dict(StudyDate=21800507, StudyTime=556.875)]
    tables = {
        "metadata": [
            row | {"ViewPosition": ["PA", "LATERAL"][i % 2]} | acquisitions[i % 2] for i, row in enumerate(ids)
        ],
        "split": [row | {"split": (["train"] * 12 + ["validate"] * 2 + ["test"] * 2)[i]} for i, row in enumerate(ids)][
            ::-1
        ],
        "chexpert": [{"study_id": row["study_id"]} | make_findings(i, sorted) for i, row in enumerate(ids) if i != 4],
    }
    for name, rows in tables.items():
        (root / f"mimic-cxr-2.0.0-{name}.csv.gz").write_bytes(
            gzip.compress(write_rows(root / "plain", rows).read_bytes())
        )
    return root


def write_chexpert_layout(root):
    for part, patients in (("train", range(10)), ("valid", range(10, 12))):
        rows = []
        for i in patients:
            write_image(root / (path := f"{part}/patient{i:05}/study1/view1_frontal.jpg"), 100 + i)
            view = (
                {"Frontal/Lateral": "Lateral", "AP/PA": ""} if i == 1 else {"Frontal/Lateral": "Frontal", "AP/PA": "AP"}
            )
            rows.append({"Path": f"CheXpert-v1.0-small/{path}", "Sex": "Male", "Age": 60} | view | make_findings(i))
        write_rows(root / f"{part}.csv", rows)
    return root


def write_ralo_layout(root, patient_count=30):
    """Write three scans for each patient, 30 h apart. The last scan of every second patient is severe."""
    header = "Subject_ID,Exam_DateTime" + ",Total GEOGRAPHIC,Total OPACITY,Notes" * 2
    lines = ["0,1,2,3,4,geo,opac,7", header]
    for index in range(3 * patient_count):
        patient, visit = divmod(index, 3)
        extent_a, extent_b = [[(1, 2), (5, 6), (5, 7)], [(1, 2), (3, 3), (2, 1)]][patient % 2][visit]
        time = datetime(2020, 3, 14, 8, 30) + timedelta(hours=30 * visit, minutes=7 * patient)
        lines.append(f"S{patient},{time:%Y%m%d_%H%M%S}.338,{extent_a},1,,{extent_b},1,rotated")
        write_image(root / f"CXR_images_scored/{index}.jpg", index)
    (root / "ralo-dataset-metadata.csv").write_text("\n".join(lines))
    return root
