import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, SHALLOW_DENSENET, read_rows
from sklearn.metrics import roc_auc_score

USAGE_EXAMPLES = {
    "models": "m = models.MultiImageModel(models.Encoder(), ['a']); import torch; "
    "assert m(torch.rand(2, 1, 32, 32), torch.tensor([[0, 1]]), torch.zeros(1, 2)).shape == (1, 1)",
    "augment": "import torch; assert augment.moco_view(torch.rand(2, 1, 50, 50), 32).shape == (2, 1, 32, 32)",
    "data": "from PIL import Image; Image.linear_gradient('L').save('a.png'); "
    "assert data.read_image('a.png', 16).shape == (16, 16)",
    "metrics": "assert metrics.compute_auc([0, 1, 1], [0.5, 0.9, 0.5]) == 0.75",
}


@pytest.mark.parametrize("module", USAGE_EXAMPLES)
def test_standalone_module_works_when_copied_alone(module, tmp_path):
    shutil.copy(ROOT / f"{module}.py", tmp_path)
    emulate_windows = "import sys, torch; sys.modules['fcntl'] = None"
    code = f"{emulate_windows}; import {module}; {USAGE_EXAMPLES[module]}"
    subprocess.run([sys.executable, "-E", "-c", code], cwd=tmp_path, check=True)


def test_installed_command_runs_the_demo(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in (*ROOT.glob("*.py"), "pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for package in ("baselines", "cohort", "imaging", "inference", "pretrained", "utils", "reporting", "training"):
        shutil.copytree(ROOT / package, source / package)
    pip_install = "-m pip install -q --no-deps --no-index --no-build-isolation".split()
    subprocess.run([sys.executable, *pip_install, "--target", site, source], check=True)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "cxr_prognosis"}

    (site / "sitecustomize.py").write_text(SHALLOW_DENSENET)
    (tmp_path / "utils.py").write_text("raise ImportError('this file belongs to the user')")
    command = [sys.executable, site / "bin/cxr-prognosis", "demo", "--patients", "200"]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True)
    assert "synthetic" in output and "$ python train_mip.py" in output
    demo = tmp_path / "runs/demo"
    sip, mip, baseline = (row for row in read_rows(demo / "report/metrics.csv") if row["label"] == "any_96h")
    assert (sip["model"], mip["model"], baseline["model"], sip["scans"]) == ("sip", "mip", "baseline", mip["scans"])
    for result in (sip, mip):
        rows = [row for row in read_rows(demo / result["model"] / "test.csv") if row["any_96h"]]
        expected = roc_auc_score([int(row["any_96h"]) for row in rows], [float(row["any_96h_score"]) for row in rows])
        assert float(result["auc"]) == pytest.approx(expected, abs=1e-4)
        assert expected > 0.6  # 40 test patients; rounding differences between CPUs move it by a few hundredths
    assert float(mip["auc"]) > 0.7
