"""Apply the paper's augmentations to batches [N, 1, H, W] in 0..255, on whatever device holds them.

The `*_view` functions draw for each image separately, from torch's global generators. Parameters
are drawn on the CPU, so nothing here waits for a GPU.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_AREA = 0.2  # of a pretraining crop
BLUR_RADIUS = 8  # four times the largest sigma
WHOLE_IMAGE = torch.tensor([0.0, 0, 1, 1])  # as a box


def moco_view(images: Tensor, size: int, min_area: float = MIN_AREA, crop_probability: float = 1) -> Tensor:
    """Apply Appendix A: crop, flips, blur, noise and histogram normalisation.

    By default it always crops, as the authors' release does; the appendix has a `crop_probability` of 0.5.
    Below the paper's 224 px, blur and noise shrink as they would in a resized view.
    """
    image_count = len(images)
    scale = min(1, size / 224)
    boxes = sample_boxes(image_count, min_area)
    if crop_probability < 1:
        boxes[torch.rand(image_count) >= crop_probability] = WHOLE_IMAGE
    x = crop_images(images, boxes, size, flips=torch.rand(image_count, 2) < 0.5)
    blurred = sample_half(image_count).to(x.device, non_blocking=True)
    noisy = sample_half(image_count).to(x.device, non_blocking=True)
    if len(blurred):
        x[blurred] = blur(x[blurred], sigma=sample_uniform(0.1, 2.0, len(blurred)) * scale)
    if len(noisy):
        x[noisy] = add_noise(x[noisy], snr=sample_uniform(4, 8, len(noisy)) / scale)
    return normalize_histogram(x)


def finetune_view(images: Tensor, size: int, random_affine: bool = False, equalise: bool = True) -> Tensor:
    """Resize and flip (3.2). `random_affine` adds FT RA of 4.3, whose ranges the paper does not give."""
    image_count = len(images)
    x = resize_images(images, size, flips=torch.rand(image_count, 2) < 0.5)
    if random_affine:
        x = apply_affine(
            x,
            sample_uniform(-15, 15, image_count),
            shear=sample_uniform(-10, 10, image_count, 2),
            shift=sample_uniform(-0.1, 0.1, image_count, 2),
        )
    return normalize_histogram(x) if equalise else x


def plain_view(images: Tensor, size: int, equalise: bool = True) -> Tensor:
    """Return a trained model's input. Pass its `image_size` and its `encoder.equalised`."""
    x = resize_images(images, size)
    return normalize_histogram(x) if equalise else x


def sample_half(image_count: int) -> Tensor:
    """Return the indices of a random subset, which holds each image with probability 0.5."""
    return torch.where(torch.rand(image_count) < 0.5)[0]


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def sample_boxes(image_count: int, min_area: float = MIN_AREA) -> Tensor:
    """Return boxes [N, 4] of (top, left, height, width) in fractions of the image, with areas in `min_area`..1.

    Aspect ratios lie in 3/4..4/3, narrowed so that each side stays between sqrt(20%) and the whole.
    """
    area = sample_uniform(min_area, 1, image_count)
    max_ratio = torch.minimum(1 / area, area / MIN_AREA).clamp(1, 4 / 3)
    ratio = max_ratio ** sample_uniform(-1, 1, image_count)
    sides = torch.stack([area / ratio, area * ratio], 1).sqrt()
    return torch.cat([torch.rand(image_count, 2) * (1 - sides), sides], 1)


def crop_images(images: Tensor, boxes: Tensor, size: int, flips: Tensor | None = None) -> Tensor:
    """Resize each image's box, bilinearly with antialiasing. `flips` [N, 2] is (vertical, horizontal)."""
    x = squeeze_channel(images).float()
    boxes = boxes.to(x.device, non_blocking=True)
    for axis in (0, 1):
        length = x.shape[1]
        position = (torch.arange(size, device=x.device) + 0.5) / size
        if flips is not None:
            flipped = flips.to(x.device, non_blocking=True)[:, axis, None]
            position = torch.where(flipped, position.flip(0), position)
        start = length * boxes[:, axis, None, None]
        extent = length * boxes[:, axis + 2, None, None]
        centre = start + extent * position[..., None] - 0.5  # [N, size, 1], in source pixels
        radius = (extent / size).clamp(min=1)  # of a triangular filter, which widens when the image shrinks
        taps = torch.arange(math.ceil(2 * max(length / size, 1)), device=x.device)
        rows = (centre - radius).floor() + 1 + taps
        inside = (rows >= 0) & (rows < length)
        weights = (1 - (rows - centre).abs() / radius).clamp(min=0) * inside
        x = mix_rows(x, rows.long().clamp(0, length - 1), weights)
    return x[:, None]


def resize_images(images: Tensor, size: int, flips: Tensor | None = None) -> Tensor:
    return crop_images(images, WHOLE_IMAGE.expand(len(images), 4), size, flips)


def blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Apply equation 3, with a sigma in pixels for each image and mirrored edges."""
    x = squeeze_channel(images)
    offsets = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=x.device)
    g = torch.exp(-0.5 * (offsets / sigma.to(x.device, non_blocking=True)[:, None, None]) ** 2)
    g = g.where(g > 1e-12, 0)  # denormal weights slow a CPU down
    for _ in range(2):
        last = x.shape[1] - 1
        rows = torch.arange(last + 1, device=x.device)[:, None] + offsets
        mirrored = last - (last - rows.abs()).abs()
        x = mix_rows(x, mirrored, g)
    return x[:, None]


def squeeze_channel(images: Tensor) -> Tensor:
    """Convert [N, 1, H, W] to [N, H, W]."""
    if images.ndim != 4 or images.shape[1] != 1:
        raise ValueError(f"images must be [N, 1, H, W], with one grey channel, not {list(images.shape)}")
    return images[:, 0]


def mix_rows(x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return weighted means of the `rows` [N, R, taps] of x [N, H, W], transposed to [N, W, R].

    Two calls filter both axes, with another filter for each image.
    """
    image_count, height, width = x.shape
    rows = rows + height * torch.arange(image_count, device=x.device)[:, None, None]
    weights = (weights / weights.sum(-1, keepdim=True)).expand(rows.shape)
    mixed = F.embedding_bag(rows.flatten(0, 1), x.flatten(0, 1), per_sample_weights=weights.flatten(0, 1), mode="sum")
    return mixed.view(image_count, -1, width).transpose(1, 2).contiguous()


def add_noise(images: Tensor, snr: Tensor) -> Tensor:
    """Apply equation 4: sigma_noise = mu_image / SNR."""
    sigma = images.mean((1, 2, 3)) / snr.to(images.device, non_blocking=True)
    return torch.randn_like(images).mul_(sigma.view(-1, 1, 1, 1)).add_(images)


def apply_affine(images: Tensor, angle: Tensor, shear: Tensor, shift: Tensor) -> Tensor:
    """Shear in x and y, rotate clockwise (degrees) and shift by (x, y) image sides, filling with black."""
    cos, sin, one = angle.deg2rad().cos(), angle.deg2rad().sin(), torch.ones_like(angle)
    x, y = shear.deg2rad().tan().unbind(1)
    inverse_rotation = torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2)
    inverse_shear = torch.stack([one + x * y, x, y, one], 1).view(-1, 2, 2)
    source = inverse_shear @ inverse_rotation
    theta = torch.cat([source, -source @ (2 * shift[..., None])], 2).to(images.device, non_blocking=True)
    return F.grid_sample(images, F.affine_grid(theta, list(images.shape), False), align_corners=False)


def normalize_histogram(images: Tensor, bins: int = 256) -> Tensor:
    """Map each image to 0..255 through its cumulative histogram, interpolated linearly (4.1)."""
    x = images.flatten(1)
    low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
    position = (x - low).mul_(bins / (high - low).clamp(min=1e-6))
    index = position.long().clamp_(max=bins - 1)  # each pixel's bin
    counts = x.new_zeros(len(x), bins + 1).scatter_add_(1, index, x.new_ones(1).expand_as(x))
    counts *= 255 / x.shape[1]
    cumulative = counts.cumsum(1).gather(1, index)
    rise_to_next_bin = counts[:, 1:].gather(1, index)
    return cumulative.addcmul_(position.frac_(), rise_to_next_bin).view_as(images)
