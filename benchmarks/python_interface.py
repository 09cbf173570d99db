"""Score a scans table as in docs/python.md, for speed.py.

python -m benchmarks.python_interface runs/sip scans.csv
"""

import csv
import sys
from pathlib import Path

import numpy as np
import torch

import augment
import data
import models


def main() -> None:
    run_directory, table = map(Path, sys.argv[1:])
    with open(table) as file:
        paths = [table.parent / row["path"] for row in csv.DictReader(file)]
    model = models.load(run_directory)
    side = data.stored_side(model.image_size)
    images = torch.stack([data.read_image(path, side) for path in paths])[:, None]
    risks = model.risks(augment.plain_view(images, model.image_size, model.encoder.equalised))
    np.savetxt(table.with_name("python-risks.csv"), risks.numpy())


if __name__ == "__main__":
    main()
