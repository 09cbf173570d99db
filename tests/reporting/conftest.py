import os

import pytest
import sklearn
from helpers import write_rows
from matplotlib.figure import Figure
from PIL import Image
from report_checks import ROWS

from reporting import figures, output


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, request):
    """Run in `tmp_path`, with the manifest m.csv. Only tests with "figure" or "html" in their name render those."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    write_rows(tmp_path / "m.csv", ROWS)
    if "figure" not in request.node.name:
        monkeypatch.setattr(figures, "write_figures", lambda *_: {})
    if "html" not in request.node.name:
        monkeypatch.setattr(output, "_render_html", lambda markdown, directory: markdown)
    with sklearn.config_context(skip_parameter_validation=True):
        yield


@pytest.fixture
def drawn(monkeypatch):
    """Collect the figures by name, and write small files in their place."""
    by_name = {}

    def save_figure(figure, path, **_):
        by_name[path.stem] = figure
        Image.new("L", (8, 8)).save(path, "png")

    monkeypatch.setattr(Figure, "savefig", save_figure)
    return by_name
