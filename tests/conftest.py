import os
from pathlib import Path

import pytest
import sklearn
import torch
import torchvision
from helpers import SHALLOW_DENSENET, SMALL_RUN_FLAGS, read_rows, run_script, write_rows
from torchvision.models.resnet import Bottleneck

from cohort import synthetic
from reporting import figures, output

torch.set_num_threads(1)  # tests run in parallel
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def shallow_densenet():
    """Gives DenseNet-121 one layer in each of its four blocks, unless a test asks for `full_densenet`."""
    exec(SHALLOW_DENSENET, {})


@pytest.fixture
def full_densenet(monkeypatch):
    monkeypatch.setattr(torchvision.models.densenet, "DenseNet", torchvision.models.DenseNet)


@pytest.fixture(autouse=True)
def skip_slow_outputs(monkeypatch, request):
    """Only tests with "figure" or "html" in their name render those parts of a report. No test waits for the disk."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    if "figure" not in request.node.name:
        monkeypatch.setattr(figures, "write_figures", lambda *_: {})
    if "html" not in request.node.name:
        monkeypatch.setattr(output, "_render_html", lambda markdown, directory: markdown)
    with sklearn.config_context(skip_parameter_validation=True):
        yield


@pytest.fixture(scope="session")
def real_data():
    if "CXR_DATA" not in os.environ:
        pytest.skip("CXR_DATA does not name the directory of real images and reference statistics")
    return Path(os.environ["CXR_DATA"])


@pytest.fixture
def tiny_densenet(monkeypatch):
    """Replaces DenseNet-121 with a DenseNet of four layers in this process, for tests of everything around it."""
    get_model = torchvision.models.get_model

    def get_tiny_model(name, **options):
        if name == "densenet121":
            return torchvision.models.DenseNet(growth_rate=16, block_config=(2, 2), num_init_features=32, **options)
        return get_model(name, **options)

    monkeypatch.setattr(torchvision.models, "get_model", get_tiny_model)


class TinyResNet(torchvision.models.ResNet):
    """It has ResNet-18's stages and output width, and 4% of its weights."""

    def __init__(self):
        super().__init__(Bottleneck, [1, 1, 1, 1], num_classes=1)
        self.fc = torch.nn.Linear(512, 1)

    def _make_layer(self, block, planes, *arguments, **options):
        return super()._make_layer(block, planes // 4, *arguments, **options)


@pytest.fixture(scope="module")
def tiny_resnet():
    """Replaces ResNet-18 in this process with TinyResNet, for tests of everything around it."""
    get_model = torchvision.models.get_model

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torchvision.models, "resnet18", TinyResNet)
        patch.setattr(
            torchvision.models,
            "get_model",
            lambda name, **options: TinyResNet() if name == "resnet18" else get_model(name, **options),
        )
        yield


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """About 120 synthetic scans of 30 patients, with absolute paths so that tests can save edited copies anywhere."""
    directory = tmp_path_factory.mktemp("cohort")
    synthetic.write_cohort(directory, 30, seed=1)
    file = directory / "m.csv"
    run_script("prepare", "--scans", directory / "scans.csv", "--events", directory / "events.csv", "--out", file)
    return write_rows(file, [row | {"path": directory / row["path"]} for row in read_rows(file)])


@pytest.fixture(scope="session")
def small_manifest(manifest):
    """25 training scans, so that shards are uneven; 5 validation scans; and fewer test scans than two ranks."""
    rows = []
    for split, scan_count in {"train": 25, "val": 5, "test": 1}.items():
        rows += [row for row in read_rows(manifest) if row["split"] == split][:scan_count]
    return write_rows(manifest.with_name("small.csv"), rows)


@pytest.fixture(scope="session")
def trained_run_directory(manifest):
    """A directory with the DenseNet runs moco, sip and mip."""
    runs, flags = manifest.parent / "runs", ["--data", manifest, *SMALL_RUN_FLAGS]
    run_script("moco_pretrain", *flags, "--queue-size", 64, "--lr", 0.01, "--out", runs / "moco")
    flags += ["--init", runs / "moco", "--keep-epoch", "last"]
    run_script("finetune_single", *flags, "--out", runs / "sip")
    run_script("train_mip", *flags, "--lr", 1e-3, "--out", runs / "mip")
    return runs
