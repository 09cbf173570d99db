"""These are the paper's networks: MoCo (3.1), the single-image model (3.2) and the multi-image model (3.3).

Their classifiers, the encoder, `save` and `load` follow. Images are [N, 1, H, W] in 0..255, as from `augment.py`.
Any module that maps images to features [N, encoder.width] can be the encoder. Under autocast only the encoder
runs in low precision, so that scores are never tied by rounding.
"""

import copy
import importlib
import io
import math
import os
import re
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

# 3.1 Momentum contrast (Figure 2)


def info_nce(r_q: Tensor, r_k: Tensor, queue: Tensor, tau: float, excluded_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss of equation 1 and the top-1 accuracy. `excluded_keys` [N, K] are not negatives."""
    positive = (r_q * r_k).sum(1, keepdim=True)  # [N, 1]
    negatives = (r_q @ queue.T).masked_fill(excluded_keys, -math.inf)  # [N, K]
    logits = torch.cat([positive, negatives], 1) / tau
    loss = -logits.log_softmax(1)[:, 0].mean()
    return loss, (logits.argmax(1) == 0).float().mean()


def all_gather(x: Tensor) -> Tensor:
    """Return the `x` of every process, concatenated in rank order."""
    if not dist.is_initialized():
        return x
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts)


class MoCo(nn.Module):
    """MoCo holds an encoder, its momentum copy, and a queue of K earlier keys."""

    def __init__(
        self, encoder: "Encoder", dim: int = 128, K: int = 65536, m: float = 0.999, tau: float = 0.07, mlp: bool = False
    ) -> None:
        super().__init__()
        self.K, self.m, self.tau = K, m, tau
        width = encoder.width
        head: list[nn.Module] = [nn.Linear(width, dim)]
        if mlp:  # not in the paper: as in MoCo v3, BatchNorm keeps a short run from collapsing
            hidden = [nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()]
            head = [*hidden, *head, nn.BatchNorm1d(dim, affine=False)]
        self.encoder_q = nn.Sequential(encoder, *head)
        self.encoder_k = copy.deepcopy(self.encoder_q).requires_grad_(False)
        self.queue: Tensor = nn.Buffer(F.normalize(torch.randn(K, dim)))  # newest first
        self.queue_ids: Tensor = nn.Buffer(torch.full((K,), -1))  # the image that each key came from

    def forward(self, x_q: Tensor, x_k: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss and the top-1 accuracy for two views of N images. `ids` [N] indexes the data set."""
        self.update_key_encoder()
        r_k, all_keys = self.compute_shuffled_keys(x_k)  # [N, dim], [processes * N, dim]
        r_q = self.compute_representation(self.encoder_q, x_q)  # [N, dim]
        with disable_autocast(r_q):
            loss, top1 = info_nce(r_q, r_k, self.queue, self.tau, excluded_keys=ids[:, None] == self.queue_ids)
        self.enqueue_keys(all_keys, all_gather(ids))
        return loss, top1

    def compute_representation(self, network: nn.Sequential, x: Tensor) -> Tensor:
        encoder, head = network[0], network[1:]
        h = encoder(x)
        with disable_autocast(h):
            return F.normalize(head(h))

    def update_key_encoder(self) -> None:
        """Apply the momentum update, theta_k <- m theta_k + (1 - m) theta_q."""
        moving_average = get_ema_multi_avg_fn(self.m)
        moving_average(list(self.encoder_k.parameters()), list(self.encoder_q.parameters()), None)

    @torch.no_grad()
    def compute_shuffled_keys(self, x_k: Tensor) -> tuple[Tensor, Tensor]:
        """Encode the keys with shuffled BatchNorm, so that no query can find its key by shared statistics."""
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        order = torch.randperm(world_size * len(x_k), device=x_k.device)
        if world_size > 1:
            dist.broadcast(order, 0)
        shuffled = all_gather(x_k)[order.chunk(world_size)[rank]]
        keys = torch.cat([self.compute_representation(self.encoder_k, part) for part in self.split_keys(shuffled)])
        all_keys = all_gather(keys)[order.argsort()]
        return all_keys.chunk(world_size)[rank], all_keys

    def split_keys(self, x: Tensor) -> tuple[Tensor, ...]:
        """Split this process's keys, so that all processes together have four or more sets of batch statistics."""
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        return x.tensor_split(min(math.ceil(4 / world_size), len(x) // 2))

    def enqueue_keys(self, keys: Tensor, ids: Tensor) -> None:
        finite = keys.isfinite().all()  # a non-finite key would make the loss NaN until it leaves the queue
        self.queue = torch.where(finite, torch.cat([keys, self.queue])[: self.K], self.queue)
        self.queue_ids = torch.where(finite, torch.cat([ids, self.queue_ids])[: self.K], self.queue_ids)


# 3.2 Single-image prediction

CPU_PIXELS_PER_PASS = 8 * 224**2  # in evaluation mode; a larger batch is slower, because it does not fit in the cache


class RiskModel(nn.Module):
    """Both prediction models derive from this class. With no labels, it holds a pretrained encoder alone."""

    head: "LinearHead"

    def __init__(self, encoder: "Encoder", labels: Sequence[str], **options: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.labels = list(labels)
        self.options = options  # the subclass's other arguments, for `save`
        self.image_size = getattr(encoder, "input_size", 224)
        self.task: str | None = None
        self.clinical_columns: list[dict[str, Any]] = []
        self.average_image: dict[str, list] = {}  # the encoder's mean outputs in training, for heatmaps
        self.index_checksum: int | None = -1  # of its trained_on.npy; -1 matches no index, and None matches any
        self.indexed_weights_checksum = 0

    def link_index(self, index_checksum: int | None) -> None:
        """Record which trained_on.npy describes the present weights. `save` drops the link once they have changed."""
        self.index_checksum = index_checksum
        self.indexed_weights_checksum = self.compute_weights_checksum()

    def compute_weights_checksum(self) -> int:
        return zlib.crc32(b"".join(value.detach().cpu().float().numpy().tobytes() for value in self.parameters()))

    def get_image_weight(self) -> Tensor:
        """Return a view [labels, width] of the linear classifier's weights on the final image."""
        return self.head.linear.weight[:, : self.encoder.width]

    def extract_features(self, x: Tensor) -> Tensor:
        """Return the features [N, width] of images. The precomputed features of a frozen encoder pass through."""
        if x.ndim == 2:
            return x
        if self.training or x.is_cuda:
            return self.encoder(x)
        part_size = math.ceil(CPU_PIXELS_PER_PASS / x.shape[-1] ** 2)
        return torch.cat([self.encoder(part) for part in x.split(part_size)])

    @torch.no_grad()
    def risks(self, *inputs: Tensor | None, **named_inputs: Tensor | None) -> Tensor:
        """Return the probabilities [N, labels] for the arguments of `forward`, in evaluation mode and in float64."""
        if not self.labels:
            raise ValueError("this model is only pretrained (MoCo): use its encoder, or fine-tune it")
        modes = {module: module.training for module in self.modules()}
        try:
            return self.head.compute_risks(self.eval()(*inputs, **named_inputs).double())
        finally:
            for module, is_training in modes.items():
                module.training = is_training

    def compute_loss(self, logits: Tensor, y: Tensor, known_count: float, weights: Tensor | float = 1) -> Tensor:
        """Return the weighted mean loss over `known_count` known labels. NaN in `y` marks an unknown one."""
        return (weights * self.head.compute_losses(logits, y)).sum() / known_count


class SingleImageModel(RiskModel):
    """The single-image model is the encoder with a linear classifier appended."""

    def __init__(self, encoder: "Encoder", labels: Sequence[str], head: str = "linear", clinical: int = 0) -> None:
        super().__init__(encoder, labels, head=head)
        self.head = HEADS[head](encoder.width, labels, clinical)

    def forward(self, x: Tensor, clinical: Tensor | None = None) -> Tensor:
        """Return the logits [N, labels]."""
        h = self.extract_features(x)
        with disable_autocast(h):
            return self.head(h, clinical)


# 3.3 Multi-image prediction (Figure 3)


def cpe(t: Tensor, d: int) -> Tensor:
    """Return the continuous position embedding [..., d] of the hours `t` (equation 2)."""
    two_i = torch.arange(0, d, 2, device=t.device, dtype=t.dtype)
    angle = t[..., None] / 10000 ** (two_i / d)
    return torch.stack([angle.sin(), angle.cos()], -1).flatten(-2)


def drop_image(present: Tensor, p: float) -> Tensor:
    """Apply DropImage: mask each scan of `present` [B, T] with probability p, but never the last."""
    keep = torch.rand(present.shape, device=present.device) >= p
    keep[:, -1] = True
    return present & keep


class MultiImageModel(RiskModel):
    """Image features and time embeddings are concatenated, projected, transformed, pooled and classified.

    `skip_connection`, not in the paper, adds a linear classifier on the final image, to which the transformer is a
    residual; it also standardises the transformer's input.
    """

    def __init__(
        self,
        encoder: "Encoder",
        labels: Sequence[str],
        head: str = "linear",
        clinical: int = 0,
        dim: int = 64,
        p_drop: float = 0.1,
        pooling: str = "sum",
        dropout: float = 0.5,
        cpe_dim: int = 64,
        skip_connection: bool = False,
    ) -> None:
        super().__init__(encoder, labels, head=head, dim=dim, p_drop=p_drop, pooling=pooling, dropout=dropout)
        self.options |= {"cpe_dim": cpe_dim, "skip_connection": skip_connection}
        if pooling not in ("sum", "last"):
            raise ValueError(f"pooling must be 'sum' or 'last', not {pooling!r}")
        self.p_drop = p_drop
        self.pooling = pooling
        self.cpe_dim = cpe_dim
        self.cpe_dropout = nn.Dropout(dropout)
        self.projection = nn.Linear(encoder.width + cpe_dim, dim)
        self.transformer = nn.TransformerEncoderLayer(dim, 2, dim_feedforward=128, dropout=dropout, batch_first=True)
        self.head = HEADS[head](dim, labels, clinical)
        self.skip = nn.Linear(encoder.width, len(labels), bias=False) if skip_connection else None
        self.standardize = Standardize(encoder.width) if skip_connection else nn.Identity()

    def forward(self, x: Tensor, index: Tensor, t: Tensor, clinical: Tensor | None = None) -> Tensor:
        """Return the logits [B, labels] of B sequences over the N images `x`, each of which is encoded once.

        index  [B, T] rows of x, the final scan last, padded on the left with -1
        t      [B, T] hours before the final scan
        """
        present = index >= 0
        if self.training:
            present = drop_image(present, self.p_drop)
        features = self.extract_features(x)  # [N, width]
        with disable_autocast(features):
            h = F.embedding(index.clamp(min=0), self.standardize(features))  # [B, T, width]
            e = self.cpe_dropout(cpe(t, self.cpe_dim))  # [B, T, cpe_dim]
            z = self.projection(torch.cat([h, e], -1))  # [B, T, dim]
            z = self.transformer(z, src_key_padding_mask=~present)
            f = (z * present[..., None]).sum(1) if self.pooling == "sum" else z[:, -1]  # [B, dim]
            logits = self.head(f, clinical)
            return logits + self.skip(features[index[:, -1]]) if self.skip else logits

    @property
    def uses_history(self) -> bool:
        """The scripts start the classifier at zero on the transformer's output, which then has no effect."""
        return bool(self.head.linear.weight[:, : self.options["dim"]].any())

    def get_image_weight(self) -> Tensor:
        return self.skip.weight if self.skip else torch.empty(len(self.labels), 0)


class Standardize(nn.Module):
    """This layer standardises its input with fixed statistics."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


# Classifiers: the paper's linear head, and a hazard head


def split_label(label: str) -> tuple[str, float]:
    """Return the event and its window in hours, such as ("icu", 24). A label without a window has NaN hours."""
    match = re.fullmatch(r"(.+)_(?:(\d+)h|ever)", label.lower())
    return (match[1], float(match[2] or "inf")) if match else (f"[{label}]", math.nan)


def build_label_order_masks(labels: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Return two masks [i, j]: j is a shorter window of i's event; j is an event within the window of `any` i."""
    events, hours = zip(*map(split_label, labels), strict=True)
    same_event = torch.tensor([[i == j for j in events] for i in events])
    adverse = torch.tensor([[i == "any" and j not in ("any", "oxygen") for j in events] for i in events])
    window = torch.tensor(hours)
    return same_event & (window < window[:, None]), adverse & (window <= window[:, None])


class LinearHead(nn.Module):
    """This is the paper's linear classifier, under binary cross entropy.

    Not in the paper: it can also take clinical values, sort its risks by window, and recalibrate them.
    """

    def __init__(self, in_features: int, labels: Sequence[str], clinical: int = 0) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features + 2 * clinical, len(labels))
        self.clinical_mean = nn.Buffer(torch.zeros(clinical))
        self.clinical_std = nn.Buffer(torch.ones(clinical))
        shape = (len(labels), len(labels))  # while these masks are all False, the risks are the sigmoids
        self.is_shorter = nn.Buffer(torch.zeros(shape, dtype=torch.bool))  # see `build_label_order_masks`
        self.implies_any = nn.Buffer(torch.zeros(shape, dtype=torch.bool))
        self.covers_any = nn.Buffer(torch.zeros(shape, dtype=torch.bool))  # `any` i is the union of these labels j
        self.calibration_slope = nn.Buffer(torch.ones(len(labels)))
        self.calibration_intercept = nn.Buffer(torch.zeros(len(labels)))

    @property
    def is_same_event(self) -> Tensor:
        identity = torch.eye(len(self.is_shorter), dtype=torch.bool, device=self.is_shorter.device)
        return self.is_shorter | self.is_shorter.T | identity

    def forward(self, f: Tensor, clinical: Tensor | None = None) -> Tensor:
        if clinical is not None:
            f = torch.cat([f, self.encode_clinical(clinical)], 1)
        return self.linear(f)

    def encode_clinical(self, clinical: Tensor) -> Tensor:
        """Return the standardised values, followed by a missing-value indicator for each."""
        z = ((clinical - self.clinical_mean) / self.clinical_std).clamp(-5, 5)
        return torch.cat([z.nan_to_num(0), z.isnan().to(z.dtype)], 1)

    def get_targets(self, y: Tensor) -> Tensor:
        return y

    def compute_losses(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the losses [N, labels], which are zero where `y` is NaN."""
        is_known = (~y.isnan()).to(y.dtype)
        return F.binary_cross_entropy_with_logits(logits, y.nan_to_num(0), is_known, reduction="none")

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """An event's lowest risk goes to its shortest window, and so on; `any` is at least each of its events."""
        p = logits.sigmoid()
        ascending = p[:, None].where(self.is_same_event, math.inf).sort(2).values  # [N, labels, labels]
        window_index = self.is_shorter.sum(1).expand_as(p)
        p = ascending.gather(2, window_index[..., None])[..., 0]
        return p.maximum((p[:, None] * self.implies_any).amax(2))

    def compute_bounded_log_odds(self, logits: Tensor) -> Tensor:
        """Return the log odds, where `any` is at most the sum of the events that cover it or a longer window."""
        p = self.compute_probabilities(logits)
        bound = (p @ self.covers_any.T.to(p.dtype)).where(self.covers_any.any(1), 1)
        longer_bound = bound[:, None].where(self.is_shorter.T, 1).amin(2)
        return p.minimum(bound).minimum(longer_bound).logit(1e-16)

    def compute_log_odds(self, logits: Tensor) -> Tensor:
        """Return the log odds after recalibration, which is the identity unless --mode calibrate has fitted it."""
        return self.calibration_slope * self.compute_bounded_log_odds(logits) + self.calibration_intercept

    def compute_risks(self, logits: Tensor) -> Tensor:
        parts = logits.split(4096)  # sorting takes memory quadratic in the label count
        return torch.cat([self.compute_log_odds(part).sigmoid() for part in parts])


class HazardHead(LinearHead):
    """Not in the paper (2.4 names the gap): a logit gives the event's probability in its window, given none before.

    The hazard of `any` is that of its likeliest event plus an additional one.
    """

    def __init__(self, in_features: int, labels: Sequence[str], clinical: int = 0) -> None:
        super().__init__(in_features, labels, clinical)
        self.is_shorter[:], self.implies_any[:] = build_label_order_masks(labels)

    def compute_cumulative_hazard(self, logits: Tensor) -> Tensor:
        hazard = F.softplus(logits)
        H = hazard + hazard @ self.is_shorter.T.to(hazard.dtype)
        return H + (H[:, None] * self.implies_any).amax(2)

    def get_targets(self, y: Tensor) -> Tensor:
        """A window has a target only for scans known to be event-free in all shorter windows."""
        not_at_risk = ((y != 0)[:, None] & self.is_shorter).any(2)
        return y.masked_fill(not_at_risk, math.nan)

    def compute_losses(self, logits: Tensor, y: Tensor) -> Tensor:
        H = self.compute_cumulative_hazard(logits)
        hazard = (H - (H[:, None] * self.is_shorter).amax(2)).clamp(min=0) + 1e-7  # within each window
        window_logits = hazard + torch.log(-torch.expm1(-hazard))  # of the probability 1 - exp(-hazard)
        return super().compute_losses(window_logits, self.get_targets(y))

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return -torch.expm1(-self.compute_cumulative_hazard(logits))


HEADS = {"linear": LinearHead, "hazard": HazardHead}


# The encoder


class Encoder(nn.Module):
    """The encoder maps images to features [N, width], by the paper's DenseNet-121 or another `arch`.

    `mean`, `std` and `equalised` describe the input that the weights were trained on. The encoder applies the
    first two; the third is for the views of `augment.py`. The default scaling standardises a flat histogram.
    """

    def __init__(
        self,
        mean: Sequence[float] = (128,) * 3,
        std: Sequence[float] = (74,) * 3,
        equalised: bool = True,
        arch: str | dict[str, Any] = "densenet121",
    ) -> None:
        super().__init__()
        self.equalised = equalised
        self.arch = arch
        self.input_size: int = arch["input_size"] if isinstance(arch, dict) else 224  # that the weights were trained at
        self.frozen_layers: list[nn.Module] = []
        self.mean = nn.Buffer(torch.tensor(mean).float().view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor(std).float().view(3, 1, 1), persistent=False)
        self.features, self.pool, self.width = build_backbone(arch)

    @property
    def arch_name(self) -> str:
        return self.arch["model_type"] if isinstance(self.arch, dict) else self.arch

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def scale_input(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def encode_images(self, images: Tensor) -> Tensor:
        return self.pool(self.features(self.scale_input(images))).to(self.mean.dtype)

    def forward(self, images: Tensor) -> Tensor:
        if self.training and len(images) == 1:  # BatchNorm needs two values
            return self.encode_images(images.expand(2, -1, -1, -1))[:1]
        return self.encode_images(images)

    def freeze_stages(self, count: int) -> None:
        """Fix the stem and the first `count` of the four stages, with their BatchNorm statistics. Four is all."""
        if self.arch_name.startswith("densenet"):  # a stage is a dense block and the transition that follows it
            layer_count = 4 + 2 * count
        else:
            layer_count = 2 * count if self.arch_name.startswith("convnext") else 4 + count
        layers = list(self.features.children())[: layer_count if count else 0]
        self.frozen_layers = list(self.children()) if count == 4 else layers
        for layer in self.frozen_layers:
            layer.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Encoder":
        super().train(mode)
        for layer in self.frozen_layers:
            layer.eval()
        return self


def build_backbone(arch: str | dict[str, Any]) -> tuple[Any, Any, int]:
    """Return a network's body, its pooling and its width. `arch` is torchvision's name, or a configuration."""
    if isinstance(arch, dict) and arch["model_type"] == "gmic":  # the comparison model of Table 4
        gmic = import_sibling("baselines.gmic")
        return gmic.GMIC(arch), lambda outputs: outputs.features, gmic.FEATURE_WIDTH
    if isinstance(arch, dict):
        hub = import_sibling("baselines.hub")
        return hub.HubNetwork(arch), hub.pool_output, arch["feature_width"]
    average = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    net = torchvision.models.get_model(arch)
    if arch.startswith("densenet"):
        for name, layer in list(net.features.named_children()):
            if name.startswith("transition"):  # pooling and a 1x1 convolution commute; this order is cheaper
                parts = OrderedDict((part, getattr(layer, part)) for part in ("norm", "relu", "pool", "conv"))
                setattr(net.features, name, nn.Sequential(parts))
        return net.features, nn.Sequential(nn.ReLU(), *average), net.classifier.in_features
    if arch.startswith("convnext"):
        return net.features, nn.Sequential(net.avgpool, *net.classifier[:2]), net.classifier[2].in_features
    return nn.Sequential(OrderedDict(list(net.named_children())[:-2])), nn.Sequential(*average), net.fc.in_features


def load_encoder(name: str, arch: str = "densenet121") -> Encoder:
    """Return the pretrained encoder `chexpert` or `imagenet`, in evaluation mode. It is downloaded once."""
    weights, scaling = import_sibling("pretrained.downloads").fetch_encoder_weights(name, arch)
    encoder = Encoder(*scaling, arch)  # type: ignore[call-arg]
    encoder.load_state_dict(weights)
    return encoder.eval()


def import_sibling(name: str) -> Any:
    """Import the one extra file that an encoder outside the paper's method needs."""
    return importlib.import_module(f"{__package__}.{name}" if __package__ else name)


def disable_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


# model.pt

FORMAT_VERSION = 5
PAPER_EVENTS = ("icu", "intubation", "mortality", "any", "oxygen")
MODEL_KINDS = {"moco": RiskModel, "single": SingleImageModel, "mip": MultiImageModel}


def build_header(encoder: Encoder, image_size: int) -> dict[str, Any]:
    """Return the keys that describe the encoder, in model.pt and in checkpoint.pt."""
    scaling = {"mean": encoder.mean.flatten().tolist(), "std": encoder.std.flatten().tolist()}
    preprocessing = {"image_size": image_size, **scaling, "equalised": encoder.equalised}
    return {"format_version": FORMAT_VERSION, "arch": encoder.arch, "preprocessing": preprocessing}


def save(model: RiskModel | MoCo, path: str | Path) -> None:
    """Write `model` for `load`, atomically. `path` is a file, or a directory for model.pt."""
    if isinstance(model, MoCo):
        model = RiskModel(model.encoder_q[0], labels=[])  # type: ignore[arg-type]
    if type(model) not in MODEL_KINDS.values() or not isinstance(model.encoder, Encoder):
        raise ValueError("`load` can rebuild only this module's RiskModel classes, around its Encoder")
    is_indexed = model.indexed_weights_checksum == model.compute_weights_checksum()
    content = build_header(model.encoder, model.image_size) | {
        "kind": next(kind for kind, model_class in MODEL_KINDS.items() if type(model) is model_class),
        "task": model.task,
        "labels": model.labels,
        "clinical": [column["name"] for column in model.clinical_columns],
        "clinical_columns": model.clinical_columns,
        "options": model.options,
        "average_image": model.average_image,
        "index_checksum": model.index_checksum if is_indexed else -1,
        "state_dict": {name: value.cpu().contiguous() for name, value in model.state_dict().items()},
    }
    write_checkpoint(content, Path(path, "model.pt") if Path(path).is_dir() else Path(path))


def write_checkpoint(content: dict[str, Any], file: Path) -> None:
    buffer = io.BytesIO()  # torch would report a full disk as a RuntimeError
    torch.save(content, buffer)
    partial = file.resolve().with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "wb") as stream:
            stream.write(buffer.getbuffer())
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file.resolve())
    finally:
        partial.unlink(missing_ok=True)


def find_model_file(path: str | Path) -> Path:
    """Return the file itself, or the model.pt of a run directory, or that of a sweep's best setting."""
    for file in (Path(path), Path(path, "model.pt"), Path(path, "best/model.pt")):
        if file.is_file():
            return file
    if Path(path, "outer-0").exists():
        raise FileNotFoundError(f"{path}: a nested sweep has no single model; sweep again without --nested")
    if Path(path).exists():
        raise FileNotFoundError(f"{path}: no model.pt here; if the run is unfinished, run its command again")
    raise FileNotFoundError(f"{path}: no such run directory or file")


def check_archive(file: str | Path | IO[bytes]) -> None:
    """Raise unless the file is an intact zip archive. torch.load does not verify the checksums."""
    with zipfile.ZipFile(file) as archive:
        if archive.testzip():
            raise ValueError("it is damaged (CRC-32 mismatch); restore it from a backup")


def read_checkpoint(file: str | Path | IO[bytes]) -> dict[str, Any]:
    """Return the contents of a model.pt or checkpoint.pt, migrated to the current format. No code is run."""
    check_archive(file)
    if not isinstance(file, str | Path):
        file.seek(0)
    return migrate_checkpoint(torch.load(file, "cpu", weights_only=True))


def migrate_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"it has format version {saved['format_version']}; update cxr-prognosis to read it")
    if saved["format_version"] == 1:
        migrate_v1(saved)
    if saved["format_version"] == 2 and isinstance(saved["arch"], dict):
        import_sibling("baselines.hub").migrate_v2_weights(saved)
    if saved["format_version"] <= 2 and saved.get("labels"):
        migrate_v2(saved)
    if saved["format_version"] <= 4:
        saved["index_checksum"] = None
        if "head.is_shorter" in saved["state_dict"]:
            saved["state_dict"]["head.covers_any"] = torch.zeros_like(saved["state_dict"]["head.is_shorter"])
    return saved


def migrate_v1(saved: dict[str, Any]) -> None:
    """Add the keys of version 2, in place."""
    state = saved["state_dict"]
    saved |= {"arch": "densenet121", "task": None, "clinical_columns": []}
    saved["preprocessing"]["equalised"] = True
    if count := len(state.get("head.clinical_mean", ())):
        state["head.linear.weight"][:, -2 * count : -count] *= 10  # version 1 scaled these inputs instead
    if labels := saved.get("labels"):
        if saved["kind"] == "mip":
            saved["task"] = "mip"
        elif all(label.startswith("oxygen_") for label in labels):
            saved["task"] = "orp"
        else:
            saved["task"] = "findings" if {"atelectasis", "cardiomegaly"} & set(labels) else "sip"
        for index, name in enumerate(saved["clinical"]):
            mean, std = state["head.clinical_mean"][index].item(), state["head.clinical_std"][index].item()
            value_range = [round(mean - 2.5 * std, 3), round(mean + 2.5 * std, 3)]
            saved["clinical_columns"].append({"name": name, "range": value_range})


def migrate_v2(saved: dict[str, Any]) -> None:
    """Add the head's buffers of version 3, in place. Version 1 did not sort a linear head's risks.

    Version 2 sorted them by the labels' names alone. That is undone where the weights contradict the names.
    """
    state = saved["state_dict"]
    head = HazardHead(1, saved["labels"])  # it has the order that the names imply
    if saved["options"]["head"] == "linear":
        direction, bias = F.normalize(state["head.linear.weight"]), state["head.linear.bias"]
        is_paper_label = torch.tensor([split_label(label)[0] in PAPER_EVENTS for label in saved["labels"]])
        is_descending = (head.is_shorter * (bias[:, None] - bias)).sum(1) @ head.is_same_event.float() < -0.1
        is_opposite = direction @ direction.T < -0.5
        was_sorted = saved["format_version"] == 2
        head.is_shorter.logical_and_((is_paper_label | ~is_descending) & was_sorted)
        head.implies_any.logical_and_((is_paper_label | ~is_opposite) & was_sorted)
    saved["state_dict"] = head.state_dict(prefix="head.") | state


def load(path: str | Path) -> RiskModel:
    """Return a trained model in evaluation mode, from its model.pt, its run directory or its sweep."""
    return build_model(read_checkpoint(find_model_file(path)))


def build_encoder(saved: dict[str, Any]) -> Encoder:
    """Return the encoder that a file's header describes, ready for its weights to be loaded."""
    scaling = saved["preprocessing"]
    encoder = Encoder(scaling["mean"], scaling["std"], scaling["equalised"], saved["arch"])
    encoder.input_size = scaling["image_size"]
    return encoder


def build_model(saved: dict[str, Any]) -> RiskModel:
    if "kind" not in saved:
        raise ValueError("it is a checkpoint, not a fine-tuned model.pt")
    state = saved["state_dict"]
    clinical = {"clinical": len(state["head.clinical_mean"])} if saved["labels"] else {}
    model = MODEL_KINDS[saved["kind"]](build_encoder(saved), saved["labels"], **clinical, **saved["options"])
    load_weights(model, state)
    model.task = saved["task"]
    model.clinical_columns = saved["clinical_columns"]
    model.average_image = saved.get("average_image", {})
    model.link_index(saved["index_checksum"])
    return model.eval()


def load_weights(module: nn.Module, state: dict[str, Tensor]) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"its weights do not match the layers in models.py. {error}") from error
