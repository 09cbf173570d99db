"""--freeze-stages, recomputation and CUDA graphs, as far as a CPU can test them."""

import copy

import pytest
import torch
from helpers import SMALL_RUN_FLAGS, TRAINING_SCRIPTS, get_error_message, read_state_dict, read_summary, run_script

from models import Encoder
from training import acceleration

FIRST_TRAINED_LAYERS = {
    "densenet121": ["denseblock2", "denseblock3", "denseblock4"],
    "resnet18": ["layer2", "layer3", "layer4"],
    "convnext_tiny": ["2", "4", "6"],
}


@pytest.mark.parametrize("stage_count", [1, 2, 3])
@pytest.mark.parametrize("arch", FIRST_TRAINED_LAYERS)
def test_step_equals_one_with_the_frozen_layers_in_evaluation_mode(arch, stage_count):
    torch.manual_seed(0)
    encoder, images = Encoder(arch=arch), 255 * torch.rand(3, 1, 32, 32)
    encoder(images)  # moves BatchNorm's statistics
    reference = copy.deepcopy(encoder)
    for name, layer in reference.features.named_children():
        if name == FIRST_TRAINED_LAYERS[arch][stage_count - 1]:
            break
        layer.eval().requires_grad_(False)
    encoder.freeze_stages(stage_count)
    encoder.eval().train()

    outputs = []
    for network in (encoder, reference):
        torch.manual_seed(1)
        outputs.append(network(images))
        outputs[-1].square().sum().backward()
    torch.testing.assert_close(*outputs, atol=2e-3, rtol=0)
    torch.testing.assert_close(encoder.state_dict(), reference.state_dict(), atol=1e-3, rtol=1e-3)
    assert [p.grad is None for p in encoder.parameters()] == [p.grad is None for p in reference.parameters()]


def test_encoding_in_parts_keeps_the_gradients_and_the_statistics(tiny_densenet):
    encoder, x = Encoder().double(), 255 * torch.rand(8, 1, 56, 56).double()
    reference = copy.deepcopy(encoder)
    acceleration.encode_in_parts(encoder, x, 4).square().sum().backward()
    torch.cat([reference(part) for part in x.chunk(2)]).square().sum().backward()
    torch.testing.assert_close([p.grad for p in encoder.parameters()], [p.grad for p in reference.parameters()])
    torch.testing.assert_close(encoder.state_dict(), reference.state_dict())
    assert {value.item() for name, value in encoder.state_dict().items() if "tracked" in name} == {2}


@pytest.mark.parametrize("script", TRAINING_SCRIPTS)
def test_frozen_stages_stay_bit_for_bit_unchanged(script, trained_run_directory, small_manifest, tmp_path):
    flags = ["--data", small_manifest, *SMALL_RUN_FLAGS, "--init", trained_run_directory / "moco", "--freeze-stages", 3]
    flags += [] if script == "moco_pretrain" else ["--keep-epoch", "last", "--batch-size", 10]
    run_script(script, *flags, "--out", tmp_path / "run")
    before, after = read_state_dict(trained_run_directory / "moco/model.pt"), read_state_dict(tmp_path / "run/model.pt")
    changed_layers = {name.split(".")[2] for name, value in before.items() if not torch.equal(value, after[name])}
    assert changed_layers == {"denseblock4", "norm5"}


def test_only_a_pretrained_encoder_has_frozen_stages_by_default(trained_run_directory, small_manifest, tmp_path):
    assert read_summary(trained_run_directory / "sip")["settings"]["freeze_stages"] > 0
    flags = ["--data", small_manifest, *SMALL_RUN_FLAGS, "--arch", "resnet18", "--out", tmp_path / "run"]
    for rejected_flags in (["--mode", "cl"], ["--arch", "gmic"]):
        message = get_error_message("finetune_single", *flags, *rejected_flags, "--freeze-stages", 1)
        assert "--freeze-stages needs" in message
    run_script("finetune_single", *flags)
    assert read_summary(tmp_path / "run")["settings"]["freeze_stages"] == 0


@pytest.mark.parametrize("image_size, expected", [(224, 32), (64, 392), (512, 32)])
def test_pass_is_bounded_by_pixels(image_size, expected):
    encoder = Encoder(arch="resnet18")
    encoder.input_size = image_size
    assert acceleration.select_max_images(encoder, 32, 0, torch.float32) == expected


def capture_nothing(module):
    raise RuntimeError("operation not permitted\nwhen stream is capturing")


def capture_wrong_gradients(module):
    return lambda x: (output := module(x)) + (output - output.detach())


@pytest.mark.parametrize("frozen_stage_count", [0, 2, 4])
@pytest.mark.parametrize("capture", [capture_nothing, capture_wrong_gradients, None])
def test_graph_is_used_only_if_it_equals_an_eager_step(capture, frozen_stage_count, monkeypatch, capsys):
    """A mock replaces CUDA's capture. Without parameters to train, as in MoCo's key encoder, no gradient can differ."""
    replayed_sizes = []

    def capture_correctly(module):
        return lambda x: replayed_sizes.append(len(x)) or module(x)

    monkeypatch.setattr(acceleration, "can_capture_graphs", lambda _: True)
    monkeypatch.setattr(
        torch.cuda,
        "make_graphed_callables",
        lambda modules, *_, **__: tuple(map(capture or capture_correctly, modules)),
    )
    encoder = Encoder(arch="resnet18")
    encoder.input_size = 32
    encoder.freeze_stages(frozen_stage_count)
    expected_state = copy.deepcopy(encoder.state_dict())
    acceleration.accelerate_features(encoder, [3, 4], torch.float32, is_compiled=False)
    torch.testing.assert_close(encoder.state_dict(), expected_state, atol=0, rtol=0)
    is_rejected = capture is capture_nothing or (capture is not None and frozen_stage_count < 4)
    assert len(capsys.readouterr().out.splitlines()) == is_rejected

    replayed_sizes.clear()
    for image_count, is_training in [(3, True), (4, True), (5, True), (3, False)]:
        encoder.train(is_training)(255 * torch.rand(image_count, 1, 32, 32))
    assert replayed_sizes == ([3, 4] if capture is None and frozen_stage_count < 4 else [])
