import contextlib
import copy
import math
import resource
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision

import augment
import models
from models import Encoder, HazardHead, LinearHead, MoCo, MultiImageModel

WINDOWS = ["24h", "48h", "72h", "96h", "ever"]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def sample_images(image_count, size=32):
    return 255 * torch.rand(image_count, 1, size, size)


@pytest.mark.parametrize("training", [True, False])
def test_encoder_matches_torchvision_and_updates_its_statistics_once(training, full_densenet):
    reference = torchvision.models.densenet121().double().train(training)
    reference.classifier = torch.nn.Identity()
    for module in reference.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.uniform_(-1, 1.5)
            module.bias.data.normal_(0, 0.2)
    encoder = Encoder((120, 110, 100), (58, 57, 56)).double().train(training)
    encoder.load_state_dict(reference.state_dict())
    x, direction = sample_images(3, 72).double(), torch.randn(3, 1024).double()
    actual, expected = encoder(x), reference((x - encoder.mean) / encoder.std)
    ((actual + expected) * direction).sum().backward()
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=1e-9)
    torch.testing.assert_close(dict(encoder.state_dict()), dict(reference.state_dict()), atol=1e-9, rtol=1e-9)
    gradients = [{name: p.grad for name, p in net.named_parameters()} for net in (encoder, reference)]
    torch.testing.assert_close(*gradients, atol=1e-8, rtol=1e-8)


def test_encoder_respects_hooks_and_frozen_batchnorm(full_densenet):
    encoder, calls = Encoder(), []
    norm = encoder.features.denseblock2.denselayer3.norm2.eval()
    encoder.features.denseblock2.denselayer3.conv2.register_forward_hook(lambda *_: calls.append(1))
    encoder(sample_images(4)).sum().backward()
    assert calls == [1] and not norm.running_mean.any() and encoder.features.norm0.running_mean.any()


def test_models_accept_any_encoder_with_a_width():
    encoder = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(32 * 32, 7))
    encoder.width, index = 7, torch.tensor([[0, 1]])
    assert models.SingleImageModel(encoder, ["a"]).risks(sample_images(2)).shape == (2, 1)
    assert MultiImageModel(encoder, ["a"]).risks(sample_images(2), index, index.float()).shape == (1, 1)
    assert MoCo(encoder, 4, 8, mlp=True)(sample_images(8), sample_images(8), torch.arange(8))[0] > 0


def test_one_small_image_trains():
    assert Encoder()(sample_images(1)).isfinite().all()


def test_info_nce_is_equation_1():
    q, k, queue = (torch.nn.functional.normalize(torch.randn(n, 5).double()) for n in (4, 4, 9))
    skip = torch.rand(4, 9) < 0.3
    terms = []
    for i in range(4):
        keys = [k[i], *(key for key, skipped in zip(queue, skip[i], strict=True) if not skipped)]
        terms.append(-math.log(math.exp(q[i] @ k[i] / 0.07) / sum(math.exp(q[i] @ key / 0.07) for key in keys)))
    assert models.info_nce(q, k, queue, 0.07, skip)[0].item() == pytest.approx(np.mean(terms))


class RecordingEncoder(torch.nn.Module):
    """A small encoder that records its input batches."""

    width = 1024

    def __init__(self, norm=True):
        super().__init__()
        self.linear, self.batches = torch.nn.Linear(16, 1024), []
        self.norm = torch.nn.BatchNorm1d(1024) if norm else torch.nn.Identity()

    def forward(self, x):
        self.batches.append(x)
        return self.norm(self.linear(x))


@pytest.mark.parametrize("K, batch_size", [(100, 48), (10, 48)])
def test_queue_holds_the_newest_keys(K, batch_size):
    moco, history = MoCo(RecordingEncoder(norm=False), 8, K, m=1.0), []
    for step in range(3):
        x = torch.randn(batch_size, 16)
        moco(x, x, torch.arange(batch_size) + step * batch_size)[0].backward()
        history.insert(0, torch.nn.functional.normalize(moco.encoder_k(x)))
    torch.testing.assert_close(moco.queue, torch.cat(history)[:K])
    assert moco.queue_ids[0] == 2 * batch_size


def test_older_keys_of_the_same_image_are_not_negatives():
    moco, x, ids = MoCo(RecordingEncoder(), 8, K=8), torch.randn(8, 16), torch.zeros(8, dtype=torch.long)
    assert moco(x, x, ids)[0] > 0
    assert moco(x, x, ids)[0] == 0


def test_keys_never_share_batch_statistics_with_queries_on_one_device():
    moco, x = MoCo(RecordingEncoder(), 8, 32), torch.arange(32.0)[:, None].expand(-1, 16)
    moco(x, x, torch.arange(32))
    parts = [part[:, 0].tolist() for part in moco.encoder_k[0].batches]
    assert [len(part) for part in parts] == [8] * 4
    assert sorted(sum(parts, [])) == list(range(32)) != sum(parts, [])


def test_momentum_update():
    moco = MoCo(RecordingEncoder(), 8, 4, m=0.9)
    q, k = moco.encoder_q[0].linear.weight, moco.encoder_k[0].linear.weight
    before = k.clone()
    q.data.normal_()
    moco.update_key_encoder()
    torch.testing.assert_close(k, 0.9 * before + 0.1 * q.data)


def test_no_nan_enters_the_queue():
    moco, x = MoCo(RecordingEncoder(), 8, 16), torch.full((8, 16), math.nan)
    before = moco.queue.clone()
    moco(x, x, torch.arange(8))
    assert torch.equal(moco.queue, before)


def test_cpe_is_equation_2():
    hours = [0, 20, 20.9, 359.5]
    expected = [[f(t / 10000 ** (2 * i / 8)) for i in range(4) for f in (math.sin, math.cos)] for t in hours]
    np.testing.assert_allclose(models.cpe(torch.tensor(hours, dtype=torch.float64), 8), expected, atol=1e-12)


def test_drop_image_keeps_the_last_scan_and_the_padding():
    present = torch.ones(4000, 4, dtype=torch.bool)
    present[:, 0] = False
    kept = models.drop_image(present, 0.3).float().mean(0)
    assert kept.tolist() == [0, pytest.approx(0.7, abs=0.03), pytest.approx(0.7, abs=0.03), 1]


@pytest.mark.parametrize("pooling", ["sum", "last"])
def test_mip_is_figure_3_for_any_padding(pooling):
    model, h = MultiImageModel(RecordingEncoder(), ["a", "b"], pooling=pooling).eval(), torch.randn(6, 1024)
    index = torch.tensor([[-1, -1, 4, 5], [0, 1, 2, 3]])
    t = torch.tensor([[0, 0, 20.9, 0], [90, 50, 20, 0]])
    tokens = model.projection(torch.cat([h[4:], models.cpe(t[0, 2:], 64)], 1))
    z = model.transformer(tokens[None])[0]
    expected = model.head.linear(z.sum(0) if pooling == "sum" else z[-1])
    with torch.no_grad():
        torch.testing.assert_close(model(h, index, t)[0], expected)


def test_autocast_applies_only_to_the_encoder():
    model = models.SingleImageModel(Encoder(), ["a"]).eval()
    x = sample_images(1, 64)
    fp32_logits = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(x)
    assert 0 < (logits - fp32_logits).abs() < 0.04
    assert logits.dtype == torch.float32
    assert not torch.equal(logits, logits.bfloat16().float())


def test_unknown_labels_are_masked():
    head, logits = LinearHead(4, ["a", "b"]), torch.tensor([[0.5, 3.0]], requires_grad=True)
    loss = head.compute_losses(logits, torch.tensor([[1, math.nan]])).sum()
    loss.backward()
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-0.5)))
    assert logits.grad[0, 1] == 0
    assert head.compute_losses(logits, torch.full((1, 2), math.nan)).sum() == 0


def build_sorting_head(head_class, labels):
    head = head_class(4, labels)
    head.is_shorter[:], head.implies_any[:] = models.build_label_order_masks(labels)
    return head


def test_a_large_batch_is_scored_in_parts_with_the_same_risks(tiny_densenet, monkeypatch):
    model = models.SingleImageModel(Encoder(), ["a"])
    x = sample_images(5)
    expected = model.risks(x)
    monkeypatch.setattr(models, "CPU_PIXELS_PER_PASS", 2 * x[0].numel())
    batch_sizes = []
    model.encoder.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    torch.testing.assert_close(model.risks(x), expected, atol=1e-6, rtol=0)
    model.train()(x)  # BatchNorm needs the whole batch
    assert batch_sizes == [2, 2, 1, 5]


def test_risks_of_a_new_model_are_its_sigmoids_in_evaluation_mode(tiny_densenet):
    model = models.SingleImageModel(Encoder(), ["survival_24h", "survival_96h", "any_24h", "discharge_24h"])
    model.encoder.features.norm0.eval()
    x, state = sample_images(4), copy.deepcopy(model.state_dict())
    risks = model.risks(x)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert model.encoder.features.norm5.training and not model.encoder.features.norm0.training
    torch.testing.assert_close(risks, model.eval()(x).double().sigmoid())


def test_moco_is_saved_as_its_query_encoder_and_loaded_weights_are_contiguous(tiny_densenet, tmp_path):
    moco = MoCo(Encoder(), K=4).to(memory_format=torch.channels_last)
    models.save(moco, tmp_path)
    state = safetensors.torch.load(safetensors.torch.save(models.load(tmp_path).state_dict()))
    torch.testing.assert_close(state, moco.encoder_q[0].state_dict(prefix="encoder."))


@pytest.mark.parametrize("head", [LinearHead, HazardHead])
def test_risks_are_ordered(head):
    labels = [f"{event}_{window}" for event in ("icu", "any", "mortality") for window in reversed(WINDOWS)]
    risks = build_sorting_head(head, labels).compute_risks(5 * torch.randn(500, 15).double()).view(500, 3, 5).flip(2)
    assert (risks.diff(dim=2) >= 0).all()
    assert (risks[:, 1:2] >= risks).all()


def test_ordering_only_exchanges_risks_within_an_event():
    head = build_sorting_head(LinearHead, ["icu_48h", "icu_24h", "icu", "oxygen_24h", "any_24h", "edema"])
    p = torch.tensor([[0.2, 0.3, 0.9, 0.8, 0.1, 0.05]]).double()
    assert head.compute_risks(p.logit())[0].tolist() == pytest.approx([0.3, 0.2, 0.9, 0.8, 0.2, 0.05])


def test_hazard_loss_is_the_discrete_time_likelihood():
    head, logits, nan = HazardHead(4, [f"icu_{window}" for window in WINDOWS]), torch.randn(1, 5).double(), math.nan
    h = logits.sigmoid()[0].tolist()
    cases = {(0, 0, 1, 1, 1): (1 - h[0]) * (1 - h[1]) * h[2], (0, 0, nan, nan, nan): (1 - h[0]) * (1 - h[1])}
    for y, likelihood in cases.items():
        loss = head.compute_losses(logits, torch.tensor([y]).double()).sum()
        assert loss.item() == pytest.approx(-math.log(likelihood), abs=1e-5)


def test_training_step_never_synchronises_with_the_device(monkeypatch):
    """Meta tensors have no values, so anything that would stall a GPU to read one fails here."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it has no meta form
    x, index = torch.zeros(4, 1, 80, 80, dtype=torch.uint8, device="meta"), torch.arange(4, device="meta")
    moco = MoCo(Encoder(), K=16).to("meta")
    moco(augment.moco_view(x, 32), augment.moco_view(x, 32), index)[0].backward()
    mip, values = MultiImageModel(Encoder(), ["any_24h", "icu_24h"], "hazard", 2).to("meta"), index.view(2, 2).float()
    logits = mip(augment.finetune_view(x, 32, True), index.view(2, 2), values, values)
    mip.head.compute_losses(logits, values).sum().backward()
    assert all(p.grad is not None for p in [*moco.encoder_q.parameters(), *mip.parameters()])


@pytest.mark.parametrize("pooling", ["mean", "Sum"])
def test_unknown_pooling_is_rejected(pooling):
    with pytest.raises(ValueError, match="'sum' or 'last'"):
        models.MultiImageModel(models.Encoder(arch="resnet18"), ["a"], pooling=pooling)


@pytest.mark.parametrize("name", ["moco", "sip", "mip"])
def test_save_is_the_inverse_of_load(name, trained_run_directory, tmp_path):
    models.save(models.load(trained_run_directory / name), tmp_path)
    expected, actual = (
        torch.load(run / "model.pt", weights_only=True) for run in (trained_run_directory / name, tmp_path)
    )
    torch.testing.assert_close(actual.pop("state_dict"), expected.pop("state_dict"), atol=0, rtol=0)
    assert actual == expected


@pytest.mark.parametrize(
    "labels, bias, weight_sign, is_sorted",
    [
        (["any_ever", "home_ever"], [0.0, 0.0], -1, False),
        (["event_free_24h", "event_free_96h"], [2.0, 0.0], 1, False),
        (["effusion_24h", "effusion_96h"], [0.0, 0.5], 1, True),
        (["any_96h", "icu_96h"], [0.0, 0.0], -1, True),
    ],
)
def test_version_2_risks_stay_sorted_unless_the_weights_contradict_the_names(labels, bias, weight_sign, is_sorted):
    state = {"head.linear.weight": torch.tensor([[1.0], [weight_sign]]), "head.linear.bias": torch.tensor(bias)}
    saved = {"format_version": 2, "labels": labels, "options": {"head": "linear"}, "state_dict": state}
    models.migrate_v2(saved)
    assert (saved["state_dict"]["head.is_shorter"] | saved["state_dict"]["head.implies_any"]).any() == is_sorted


def test_failed_save_keeps_the_earlier_model(tiny_densenet, tmp_path):
    models.save(models.SingleImageModel(Encoder(), ["a"]), tmp_path)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises((RuntimeError, OSError)):
            models.save(models.SingleImageModel(Encoder(), ["b"]), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert models.load(tmp_path).labels == ["a"] and [file.name for file in tmp_path.iterdir()] == ["model.pt"]
