import pytest
from helpers import write_rows
from matplotlib.figure import Figure
from PIL import Image
from report_checks import ROWS


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run in `tmp_path`, with the manifest m.csv."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "m.csv", ROWS)


@pytest.fixture
def drawn(monkeypatch):
    """Collect the figures by name, and write small files in their place."""
    by_name = {}

    def save_figure(figure, path, **_):
        by_name[path.stem] = figure
        Image.new("L", (8, 8)).save(path, "png")

    monkeypatch.setattr(Figure, "savefig", save_figure)
    return by_name
