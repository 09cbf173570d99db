import functools
import hashlib
import http.server
import os
import re
import shutil
import socket
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torchvision
from helpers import ROOT, SMALL_RUN_FLAGS, load_encoder, run_script

import models
from models import Encoder
from pretrained import downloads
from pretrained.external import describe_scaling
from pretrained.sources import compute_encoder_digest
from utils import devices
from utils.cli import InputError


@pytest.fixture(scope="module")
def densenet():
    torch.manual_seed(0)
    net = torchvision.models.densenet121().eval()
    net.classifier = torch.nn.Identity()
    return net


def assert_same_features(encoder, net, scale):
    x = 255 * torch.rand(2, 1, 32, 32)
    expected = net(scale(x.expand(-1, 3, -1, -1)))
    torch.testing.assert_close(encoder.eval()(x), expected, rtol=1e-3, atol=1e-5 * expected.max().item())


def scale_for_imagenet(x):
    return torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])(x / 255)


def add_prefix(prefix, net):
    return {prefix + key: value for key, value in net.state_dict().items()}


def test_authors_checkpoint_loads_from_a_url(densenet, tmp_path, monkeypatch):
    name = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": name})
    with monkeypatch.context() as patch:
        for module in ("pytorch_lightning", "pytorch_lightning.callbacks", name):
            patch.setitem(sys.modules, module, types.SimpleNamespace(ModelCheckpoint=callback))
        torch.save(
            {"state_dict": add_prefix("model.encoder_q.", densenet), "callbacks": {callback: {}}}, tmp_path / "a.pt"
        )
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert_same_features(load_encoder(f"{url}/a.pt"), densenet, lambda x: x)
        with pytest.raises(InputError, match="404"):
            load_encoder(f"{url}/typo.pt")
        server.shutdown()


def test_moco_cxr(densenet, tmp_path):
    torch.save({"state_dict": add_prefix("module.encoder_q.", densenet)}, tmp_path / "a.pt")
    assert_same_features(load_encoder(str(tmp_path / "a.pt")), densenet, lambda x: (x / 255 - 0.5020) / 0.085585)


def test_torchvision_with_its_old_key_names(densenet, tmp_path):
    old = {
        re.sub(r"(layer\d+\.\D+)([12])", r"\1.\2", k): v for k, v in densenet.state_dict().items() if "tracked" not in k
    }
    torch.save(old | {"classifier.weight": torch.zeros(1000, 1024)}, tmp_path / "a.pt")
    assert_same_features(load_encoder(str(tmp_path / "a.pt")), densenet, scale_for_imagenet)


def test_imagenet(densenet, tmp_path, monkeypatch):
    import huggingface_hub
    import safetensors.torch

    safetensors.torch.save_file(densenet.state_dict(), tmp_path / "a")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: tmp_path / "a")
    encoder = load_encoder("imagenet")
    assert_same_features(encoder, densenet, scale_for_imagenet)
    assert not encoder.equalised and load_encoder("imagenet", scaling=["equalised"]).equalised


def test_checkpoint_and_model_hold_the_same_encoder(trained_run_directory):
    for run in ("moco", "mip"):
        a, b = (load_encoder(str(trained_run_directory / run / file)) for file in ("model.pt", "checkpoint.pt"))
        assert compute_encoder_digest(a) == compute_encoder_digest(b)


def test_documented_export_to_torchvision(trained_run_directory, monkeypatch):
    monkeypatch.chdir(trained_run_directory.parent)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/weights.md").read_text(), re.S)[1], names)
    assert_same_features(load_encoder("runs/moco"), names["net"], names["scale"])


def test_invalid_sources_are_rejected(densenet, tmp_path):
    class ExecutesCode:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    partial = {key: value for key, value in densenet.state_dict().items() if "denseblock4" not in key}
    files = {"no key matches": {"fc": torch.ones(1)}, "is missing": partial, "plain values": {"a": ExecutesCode()}}
    for message, content in (files | {"format version 99": {"format_version": 99}}).items():
        torch.save(content, tmp_path / "a.pt")
        with pytest.raises(InputError, match=message):
            load_encoder(str(tmp_path / "a.pt"))
    with pytest.raises(InputError, match="no such run directory"):
        load_encoder("imagnet")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "wrapper, prefix, infix",
    [
        ("state_dict", "module.densenet121.", ""),
        ("model", "_orig_mod.backbone.", ""),
        ("net", "", "layers."),
        ("weights", "encoder_q._orig_mod.", ""),
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_encoder_is_found_under_any_prefix(wrapper, prefix, infix, zipped, densenet, tmp_path):
    state = {re.sub(r"(denselayer\d+\.)", rf"\1{infix}", k): v for k, v in add_prefix(prefix, densenet).items()}
    momentum_encoder = {key: value + 1 for key, value in add_prefix("encoder_k.", densenet).items()}
    content = {"other": momentum_encoder, wrapper: state, "best": np.float64(0.8)}
    torch.save(content, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    named = load_encoder(str(tmp_path / "a.pt"), scaling=["imagenet"])
    assert_same_features(named, densenet, scale_for_imagenet)
    rescaled = load_encoder(str(tmp_path / "a.pt"), scaling=["5", "50"])
    assert_same_features(rescaled, densenet, lambda x: (x - 5) / 50)


def test_torchxrayvision(full_densenet, tmp_path):
    net = torchvision.models.densenet121().eval()
    net.features.conv0, net.classifier = torch.nn.Conv2d(1, 64, 7, 2, 3, bias=False), torch.nn.Identity()
    net.register_buffer("op_threshs", torch.ones(18))
    torch.save(net, tmp_path / "module.pt")
    with pytest.raises(InputError, match=r"torch.save\(torch.load\(.*module.pt.*state_dict"):
        load_encoder(str(tmp_path / "module.pt"))
    torch.save(net.state_dict(), tmp_path / "a.pt")
    assert_same_features(load_encoder(str(tmp_path / "a.pt")), net, lambda x: (2 * x[:, :1] / 255 - 1) * 1024)
    assert "not equalised, mean 127.5, std 0.1245" in describe_scaling(load_encoder(tmp_path / "a.pt"))


@pytest.mark.parametrize("arch", ["resnet18", "convnext_tiny", "densenet169"])
def test_other_architectures_match_torchvision(arch, tmp_path):
    net = torchvision.models.get_model(arch).eval()
    for name, parameter in net.named_parameters():
        if name.startswith("classifier.0") or name.endswith("layer_scale"):
            parameter.data.uniform_(0.1, 1)
    torch.save(net.state_dict(), tmp_path / "a.pt")
    last = [name for name, module in net.named_modules() if getattr(module, "out_features", 0) == 1000][-1]
    net.set_submodule(last, torch.nn.Identity())
    assert_same_features(load_encoder(str(tmp_path / "a.pt"), arch), net, scale_for_imagenet)
    with pytest.raises(InputError, match="densenet121"):
        load_encoder(str(tmp_path / "a.pt"))


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    net = torchvision.models.resnet18().eval()
    net.fc = torch.nn.Identity()
    return net


def test_moco_cxr_resnet(resnet, tmp_path):
    torch.save({"state_dict": add_prefix("module.encoder_q.", resnet)}, tmp_path / "a.pt")
    encoder = load_encoder(str(tmp_path / "a.pt"), "resnet18")
    assert_same_features(encoder, resnet, lambda x: (x / 255 - 0.5020) / 0.085585)
    assert encoder.equalised


def test_resnet_saved_as_a_sequential(resnet, tmp_path):
    torch.save(add_prefix("backbone.", torch.nn.Sequential(*list(resnet.children())[:9])), tmp_path / "a.pt")
    encoder = load_encoder(str(tmp_path / "a.pt"), "resnet18", ["127.5", "127.5"])
    assert_same_features(encoder, resnet, lambda x: x / 127.5 - 1)


GREY_STEM, IMAGENET_CLASSIFIER = torch.ones(32, 1, 7, 7), {"classifier.weight": torch.zeros(1000, 8)}
LAYOUTS = {  # wrapper, prefix, other weights; the scaling that the file determines
    "authors": ("state_dict", "model.encoder_q.", {}, "authors"),
    "MoCo-CXR": ("state_dict", "module.encoder_q.", {}, "moco-cxr"),
    "another MoCo": ("model", "encoder_q.", {}, None),
    "CheXNet": ("state_dict", "module.densenet121.", {}, "imagenet"),
    "torchvision": (None, "", IMAGENET_CLASSIFIER, "imagenet"),
    "14 findings": (None, "", {"classifier.weight": torch.zeros(14, 8)}, None),
    "unused ImageNet classifier": ("state_dict", "backbone.", IMAGENET_CLASSIFIER, None),
    "op_threshs": (
        None,
        "",
        {"features.conv0.weight": GREY_STEM, "op_threshs": torch.ones(18)},
        "torchxrayvision",
    ),
    "no op_threshs": (None, "", {"features.conv0.weight": GREY_STEM}, None),
    "grey, 1000 classes": (None, "", {"features.conv0.weight": GREY_STEM} | IMAGENET_CLASSIFIER, None),
}


def get_scaling(encoder):
    return encoder.mean.flatten().tolist(), encoder.std.flatten().tolist(), encoder.equalised


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scaling_is_required_unless_the_file_determines_it(layout, tiny_densenet, tmp_path):
    wrapper, prefix, other_weights, expected_name = LAYOUTS[layout]
    state = {prefix + name: value for name, value in (Encoder().state_dict() | other_weights).items()}
    torch.save({wrapper: state} if wrapper else state, source := str(tmp_path / "a.pt"))
    for scaling in (None, ["equalised"]):
        if expected_name:
            mean, std, equalised = get_scaling(load_encoder("scratch", scaling=[expected_name]))
            assert get_scaling(load_encoder(source, scaling=scaling)) == (mean, std, equalised or bool(scaling))
        else:
            with pytest.raises(InputError, match="pass --scaling: one of imagenet, torchxrayvision, unit"):
                load_encoder(source, scaling=scaling)


def test_legacy_is_not_a_scaling(densenet, tmp_path):
    torch.save(densenet.state_dict(), tmp_path / "a.pt")
    with pytest.raises(InputError, match="--scaling takes"):
        load_encoder(tmp_path / "a.pt", scaling=["legacy"])


def test_loading_reads_a_file_once_and_draws_no_weights(trained_run_directory, monkeypatch):
    loaded_files, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda file, *a, **k: loaded_files.append(file) or load(file, *a, **k))
    load_encoder(trained_run_directory / "moco", seed=3)
    random_state = torch.get_rng_state()
    devices.seed_generators(3)
    assert torch.equal(torch.get_rng_state(), random_state) and len(loaded_files) == 1


def test_deeper_network_is_rejected(tmp_path):
    torch.save(torchvision.models.resnet34().state_dict(), tmp_path / "a.pt")
    with pytest.raises(InputError, match="not a resnet18"):
        load_encoder(str(tmp_path / "a.pt"), "resnet18")


def test_checkpoint_of_a_frozen_run_gives_its_encoder(trained_run_directory, small_manifest, tmp_path):
    flags = ["--data", small_manifest, *SMALL_RUN_FLAGS, "--mode", "cl", "--init", trained_run_directory / "moco"]
    run_script("finetune_single", *flags, "--out", tmp_path / "run")
    (tmp_path / "run/model.pt").unlink()
    a, b = (load_encoder(str(path)) for path in (tmp_path / "run/checkpoint.pt", trained_run_directory / "moco"))
    assert compute_encoder_digest(a) == compute_encoder_digest(b)


@pytest.fixture
def chexpert_server(densenet, tmp_path, monkeypatch):
    """Serve a file in the layout of the CheXpert encoder from this machine, and expect its hash."""
    (served := tmp_path / "served").mkdir()
    torch.save(add_prefix("backbone.", densenet), served / "pre_train.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("TORCH_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(downloads, "CHEXPERT_URL", f"http://127.0.0.1:{server.server_port}/pre_train.pth")
        digest = hashlib.sha256((served / "pre_train.pth").read_bytes()).hexdigest()
        monkeypatch.setattr(downloads, "CHEXPERT_SHA256", digest)
        yield served / "pre_train.pth"
        server.shutdown()


def test_chexpert_is_downloaded_once_and_has_its_scaling(chexpert_server, densenet, tmp_path):
    load_encoder("chexpert")
    chexpert_server.unlink()
    encoder = load_encoder("chexpert")
    assert_same_features(encoder, densenet, lambda x: (x - 128) / 64)
    assert encoder.equalised and os.listdir(tmp_path / "hub/checkpoints") == ["chexpert_densenet121-d2f2d704.pth"]
    with pytest.raises(InputError, match="omit --arch"):
        load_encoder("chexpert", "resnet18")
    assert compute_encoder_digest(models.load_encoder("chexpert")) == compute_encoder_digest(encoder)


def test_stalled_download_times_out(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        monkeypatch.setattr(downloads, "CHEXPERT_URL", f"http://127.0.0.1:{silent_server.getsockname()[1]}/a.pth")
        with pytest.raises(InputError, match=f"timed out.* as {tmp_path}/hub/checkpoints"):
            load_encoder("chexpert")


@pytest.mark.parametrize("damage, expected", [(os.remove, "404"), (lambda file: os.truncate(file, 999), "SHA-256")])
def test_failed_or_wrong_download_leaves_no_file(damage, expected, chexpert_server, tmp_path):
    damage(chexpert_server)
    with pytest.raises(InputError, match=f"download failed .*{expected}.* Offline, save .*d2f2d704.pth"):
        load_encoder("chexpert")
    assert not os.listdir(tmp_path / "hub/checkpoints")


def test_real_chexpert_file_is_accepted_offline_and_a_changed_one_is_not(
    real_data, full_densenet, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    file = tmp_path / "hub/checkpoints/chexpert_densenet121-d2f2d704.pth"
    file.parent.mkdir(parents=True)
    shutil.copyfile(real_data / "weights/pre_train.pth", file)
    expected = load_encoder(file, scaling=["128", "64", "equalised"])
    assert compute_encoder_digest(load_encoder("chexpert")) == compute_encoder_digest(expected)
    os.truncate(file, 999)
    with pytest.raises(InputError, match="SHA-256"):
        load_encoder("chexpert")
    assert file.exists()
