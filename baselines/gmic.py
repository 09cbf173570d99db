"""COVID-GMIC (Shamout et al., 2021, arXiv:2008.01774) is the comparison model of Table 4.

A global network gives a saliency map for each label. A local network reads the K most salient patches, and gated
attention pools them. Here both together are the body of a `models.Encoder`, whose features are what the original
fuses, so the usual linear head is its fusion layer. N images of side S, T labels, K patches of side P.
"""

from collections import OrderedDict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

WIDTH = 512  # of ResNet-18's last stage
FEATURE_WIDTH = 2 * WIDTH
IMAGE_SIZE = 1024
STRIDE = 32  # pixels in one cell of a saliency map
SALIENCY_L1_WEIGHT = 0.164  # on the mean of the maps; the released example's 1e-5 on their sum
REQUIREMENTS = (
    "--arch gmic needs an --image-size that is a multiple of 32. It supports neither --compile, nor --mode cl or "
    "--keep-epoch 0, which would keep untrained attention"
)


def select_defaults(encoder: Any, task: str | None) -> dict[str, Any]:
    """Return the flags of finetune_single.py for Table 4, when it starts from `encoder`."""
    defaults = dict(epochs=20, lr=1e-4, batch_size=8, schedule="cosine")
    defaults["image_size"] = encoder.input_size if encoder.arch_name == "gmic" else IMAGE_SIZE
    return defaults | ({"initialization": "zero"} if task == "findings" else {})


def convert_encoder(encoder: Any, label_count: int, keeps_label_layers: bool, image_size: int, cache_side: int) -> Any:
    """Return a GMIC `models.Encoder` from another one, or from a ResNet-18 whose weights start both networks."""
    arch = {
        "model_type": "gmic",
        "input_size": image_size,
        "cache_side": cache_side,
        "label_count": label_count,
        "patch_count": 6,
        "patch_size": STRIDE * max(1, round(7 * image_size / IMAGE_SIZE)),  # 224 at the original's 1,024 px
        "pooling_fraction": 0.3,
    }
    converted = type(encoder)(encoder.mean.flatten().tolist(), encoder.std.flatten().tolist(), encoder.equalised, arch)
    source, target = encoder.features, converted.features
    if isinstance(source, GMIC):
        for name, module in target.named_children():
            if keeps_label_layers or name not in ("saliency_layer", "local_classifier"):
                module.load_state_dict(getattr(source, name).state_dict())
    else:
        target.global_network.load_state_dict(source.state_dict())
        target.local_network.load_state_dict(source.state_dict())
    return converted


class Outputs(NamedTuple):
    features: Tensor  # [N, 1024]: the maximum of the global feature map, and the pooled patches
    saliency: Tensor  # [N, T, S / 32, S / 32], in 0..1
    global_risks: Tensor  # [N, T]
    local_logits: Tensor  # [N, T]


class GMIC(nn.Module):
    def __init__(self, arch: dict[str, Any]) -> None:
        super().__init__()
        self.patch_count, self.patch_size = arch["patch_count"], arch["patch_size"]
        self.pooling_fraction = arch["pooling_fraction"]
        self.global_network, self.local_network = build_resnet18_body(), build_resnet18_body()
        self.saliency_layer = nn.Conv2d(WIDTH, arch["label_count"], 1, bias=False)
        self.attention = GatedAttention(WIDTH, 128)
        self.local_classifier = nn.Linear(WIDTH, arch["label_count"], bias=False)

    def forward(self, x: Tensor) -> Outputs:
        G = self.global_network(x)  # [N, 512, S / 32, S / 32]
        with torch.autocast(x.device.type, enabled=False):
            G = G.to(x.dtype)
            A = self.saliency_layer(G).sigmoid()
            corners = select_windows(A.detach(), self.patch_count, self.patch_size // STRIDE)
        patches = crop_patches(x, STRIDE * corners, self.patch_size)  # [N, K, 3, P, P]
        local_maps = self.local_network(patches.flatten(0, 1))
        with torch.autocast(x.device.type, enabled=False):
            h = local_maps.to(x.dtype).mean((2, 3)).view(len(x), self.patch_count, WIDTH)
            z = self.attention(h)  # [N, 512]
            features = torch.cat([G.amax((2, 3)), z], 1)
            return Outputs(features, A, pool_top_fraction(A, self.pooling_fraction), self.local_classifier(z))

    def compute_saliency_logits(self, x: Tensor) -> Tensor:
        return self.saliency_layer(self.global_network(x))


def build_resnet18_body() -> nn.Sequential:
    return nn.Sequential(OrderedDict(list(torchvision.models.resnet18().named_children())[:-2]))


def pool_top_fraction(saliency: Tensor, fraction: float) -> Tensor:
    """Return the mean [N, T] of each map's highest cells."""
    cells = saliency.flatten(2)
    return cells.topk(max(1, round(fraction * cells.shape[2]))).values.mean(2)


def select_windows(saliency: Tensor, count: int, side: int) -> Tensor:
    """Return the top-left cells [N, count, 2] of the most salient windows. Each one chosen is then zeroed."""
    low, high = saliency.amin((2, 3), keepdim=True), saliency.amax((2, 3), keepdim=True)
    M = ((saliency - low) / (high - low).clamp(min=1e-12)).sum(1)  # [N, height, width]
    cells = torch.arange(M.shape[-1], device=M.device)
    corners = []
    for _ in range(count):
        means = F.avg_pool2d(M[:, None], side, stride=1)
        index = means.flatten(1).argmax(1)
        corner = torch.stack([index // means.shape[-1], index % means.shape[-1]], 1)  # [N, 2]
        in_rows, in_columns = ((corner[..., None] <= cells) & (cells < corner[..., None] + side)).unbind(1)
        M = M.masked_fill(in_rows[:, :, None] & in_columns[:, None, :], 0)
        corners.append(corner)
    return torch.stack(corners, 1)


def crop_patches(x: Tensor, corners: Tensor, side: int) -> Tensor:
    """Return the slices [N, K, 3, side, side] of x [N, 3, S, S] whose top-left pixels are `corners` [N, K, 2]."""
    rows, columns = (corners[..., None] + torch.arange(side, device=x.device)).unbind(2)  # each [N, K, side]
    image_index = torch.arange(len(x), device=x.device)[:, None, None, None]
    return x[image_index, :, rows[..., None], columns[..., None, :]].permute(0, 1, 4, 2, 3)


class GatedAttention(nn.Module):
    """This averages h [N, K, width] with the weights softmax(u . (tanh(V h) * sigmoid(U h))) (Ilse et al. 2018)."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.V, self.U = nn.Linear(width, hidden_width, bias=False), nn.Linear(width, hidden_width, bias=False)
        self.u = nn.Linear(hidden_width, 1, bias=False)

    def forward(self, h: Tensor) -> Tensor:
        alpha = self.u(self.V(h).tanh() * self.U(h).sigmoid()).softmax(1)  # [N, K, 1]
        return (alpha * h).sum(1)


class TrainingModel(nn.Module):
    """This wraps a `models.SingleImageModel` on GMIC, with the outputs and loss terms that only training uses."""

    def __init__(self, model: Any, saliency_l1_weight: float = SALIENCY_L1_WEIGHT) -> None:
        super().__init__()
        self.model = model
        self.saliency_l1_weight = saliency_l1_weight

    def forward(self, images: Tensor, clinical: Tensor | None = None) -> tuple[Tensor, Outputs]:
        outputs: list[Outputs] = []
        with self.model.encoder.features.register_forward_hook(lambda _, __, output: outputs.append(output)):
            logits = self.model(images, clinical)
        return logits, Outputs(*(value[: len(images)] for value in outputs[0]))

    def compute_loss(
        self, result: tuple[Tensor, Outputs], y: Tensor, known_count: float, weights: Tensor | float = 1
    ) -> Tensor:
        """Sum the cross entropies of the fused, global and local predictions, and the L1 norm of the saliency maps."""
        fusion_logits, outputs = result
        known_weights = weights * (~y.isnan()).to(y.dtype)
        auxiliary_loss = sum(
            F.binary_cross_entropy_with_logits(logits, y.nan_to_num(0), known_weights, reduction="sum")
            for logits in (outputs.global_risks.logit(1e-7), outputs.local_logits)
        )
        fusion_loss = self.model.compute_loss(fusion_logits, y, known_count, weights)
        return fusion_loss + auxiliary_loss / known_count + self.saliency_l1_weight * outputs.saliency.mean()
