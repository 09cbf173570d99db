"""COVID-GMIC against its formulas, at 256 px with four labels."""

import math

import pytest
import torch

import models
from baselines import gmic


@pytest.fixture
def model():
    torch.manual_seed(0)
    resnet = models.Encoder(arch="resnet18")
    resnet.input_size = 256
    return models.SingleImageModel(gmic.convert_encoder(resnet, 4, False, resnet.input_size, 80), list("abcd"))


def test_parameter_count_and_output_shapes(model):
    assert sum(parameter.numel() for parameter in model.parameters()) == 22_492_416 + 4
    outputs = model.encoder.features(torch.rand(2, 3, 256, 256))
    assert outputs.saliency.shape == (2, 4, 8, 8) and outputs.features.shape == (2, 1024)
    assert model.encoder.arch["patch_size"] == 64


def test_select_windows_matches_expected_corners():
    maps = torch.zeros(1, 1, 8, 8)
    maps[..., 1:3, 4:7], maps[..., 5:7, 0:2] = torch.tensor([1, 0.9, 0.8]), 0.3
    assert gmic.select_windows(maps, 4, 2).tolist() == [[[1, 4], [1, 5], [5, 0], [0, 0]]]
    maps = torch.zeros(1, 3, 8, 8)
    maps[0, 0, :2, :2], maps[0, 1:] = 0.9, 0.1
    maps[0, 1:, 5:7, 3:5] = 0.2
    assert gmic.select_windows(maps, 2, 2).tolist() == [[[5, 3], [0, 0]]]
    assert gmic.select_windows(torch.ones(1, 2, 8, 8), 1, 2).tolist() == [[[0, 0]]]


def test_patches_are_slices_of_the_input():
    x = torch.rand(2, 3, 256, 256)
    patches = gmic.crop_patches(x, torch.tensor([[[0, 0], [32, 128]], [[160, 0], [192, 96]]]), 64)
    assert torch.equal(patches[0, 1], x[0, :, 32:96, 128:192]) and torch.equal(patches[1, 1], x[1, :, 192:, 96:160])


def test_pooling_and_loss_match_closed_form(model):
    assert gmic.pool_top_fraction(torch.arange(64.0).view(1, 1, 8, 8) / 64, 0.3).item() == 0.84375
    for layer in (model.encoder.features.saliency_layer, model.encoder.features.local_classifier, model.head.linear):
        for parameter in layer.parameters():
            torch.nn.init.zeros_(parameter)
    network, y = gmic.TrainingModel(model, 0.512), torch.tensor([[1, 0, math.nan, 1], [0, 0, 1, 1]])
    loss = network.compute_loss(network(255 * torch.rand(2, 1, 64, 64)), y, known_count=7)
    assert loss.item() == pytest.approx(3 * math.log(2) + 0.256)


def test_loss_terms_reach_expected_parameters(model):
    fusion_logits, outputs = gmic.TrainingModel(model)(255 * torch.rand(2, 1, 64, 64))
    for term, expected in [
        (outputs.global_risks, {"global_network", "saliency_layer"}),
        (outputs.local_logits, {"local_network", "attention", "local_classifier"}),
        (fusion_logits, {"global_network", "local_network", "attention"}),
    ]:
        model.zero_grad()
        term.sum().backward(retain_graph=True)
        parameters = model.encoder.features.named_parameters()
        assert {name.split(".")[0] for name, parameter in parameters if parameter.grad is not None} == expected


@torch.no_grad()
def test_attention_and_fusion_match_formulas(model):
    network, x = model.eval().encoder.features, torch.rand(2, 3, 128, 128)
    outputs = network(x)
    corners = 32 * gmic.select_windows(outputs.saliency[1:], 6, 2)[0]
    h = [network.local_network(x[1:, :, r : r + 64, c : c + 64]).mean((0, 2, 3)) for r, c in corners]
    V, U, u = (layer.weight for layer in network.attention.children())
    weights = [math.exp(u[0] @ ((V @ h_k).tanh() * (U @ h_k).sigmoid())) for h_k in h]
    z = sum(weight * h_k for weight, h_k in zip(weights, h, strict=True)) / sum(weights)
    expected = torch.cat([network.global_network(x[1:]).amax((0, 2, 3)), z])
    torch.testing.assert_close(outputs.features[1], expected, atol=1e-4, rtol=1e-4)
