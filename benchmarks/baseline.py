"""Do each job as a competent user would, on torchvision and scikit-learn. No code is shared with the product.

Features are extracted once, images are resized once for training, sequences are encoded without padding, and
loader workers do the decoding and augmentation. The training jobs print a line after each epoch.
"""

import argparse
import copy
import csv
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

LABELS = ["any_24h", "any_48h", "any_72h", "any_96h"]
WORKERS = len(os.sched_getaffinity(0))
TO_INPUT = T.Compose([T.ToTensor(), T.Lambda(lambda x: x.expand(3, -1, -1)), T.Normalize(0.449, 0.226)])
FLIPS = [T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
Rows = list[dict[str, str]]


class Items(Dataset):
    def __init__(self, count: int, load: Callable[[int], Any]) -> None:
        self.count, self.load = count, load

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


def read_image(row: dict[str, str], side: int = 224) -> Image.Image:
    return Image.open(row["path"]).convert("L").resize((side, side), Image.Resampling.BILINEAR)


def build_densenet(output_count: int, args: argparse.Namespace) -> nn.Module:
    network = torchvision.models.densenet121()
    network.load_state_dict(torch.load(args.weights))
    network.classifier = nn.Linear(1024, output_count) if output_count else nn.Identity()
    return network.to(args.device, memory_format=torch.channels_last if args.bf16 else torch.contiguous_format)


def enable_autocast(args: argparse.Namespace) -> torch.autocast:
    return torch.autocast(args.device, torch.bfloat16, enabled=args.bf16)


@torch.inference_mode()
def run_network(network: nn.Module, rows: Rows, args: argparse.Namespace) -> np.ndarray:
    network.eval()
    images = Items(len(rows), lambda i: TO_INPUT(read_image(rows[i])))
    with enable_autocast(args):
        loader = DataLoader(images, 32, num_workers=WORKERS if len(rows) > 1 else 0)
        return torch.cat([network(x.to(args.device)) for x in loader]).float().cpu().numpy()


def run_prediction(rows: Rows, args: argparse.Namespace) -> None:
    logits = run_network(build_densenet(len(LABELS), args), rows, args)
    np.savetxt(args.weights.with_name("baseline.csv"), 1 / (1 + np.exp(-logits)))


def run_study(rows: Rows, args: argparse.Namespace) -> None:
    """Cross-validate a logistic regression on frozen features, and print the mean AUC within folds."""
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    features = run_network(build_densenet(0, args), rows, args)
    patients, aucs = [row["patient_id"] for row in rows], []
    for label in LABELS:
        y = np.array([int(row[label]) for row in rows])
        model = make_pipeline(StandardScaler(), LogisticRegressionCV(scoring="neg_log_loss"))
        folds = list(StratifiedGroupKFold().split(features, y, patients))
        risks = cross_val_predict(model, features, y, cv=folds, method="predict_proba")[:, 1]
        aucs += [roc_auc_score(y[rows], risks[rows]) for _, rows in folds]
    print(np.mean(aucs))


def train_network(
    items: Items, optimizer: Any, compute_loss: Callable[..., Tensor], args: argparse.Namespace, **options: Any
) -> None:
    options |= dict(num_workers=WORKERS, persistent_workers=True, pin_memory=args.device != "cpu")
    loader = DataLoader(items, args.batch_size, True, **options)
    for epoch in range(args.epochs):
        for batch in loader:
            with enable_autocast(args):
                loss = compute_loss(*batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}  loss {loss.item():.4f}", flush=True)


def run_finetuning(all_rows: Rows, args: argparse.Namespace) -> None:
    """Train on the training split. If there is a validation split, print the final mean AUC on it."""
    rows, val_rows = ([row for row in all_rows if row["split"] == split] for split in ("train", "val"))
    images, augment = list(ThreadPoolExecutor().map(read_image, rows)), T.Compose([*FLIPS, TO_INPUT])
    y, val_y = (
        torch.tensor([[float(row[label]) for label in args.labels] for row in part]) for part in (rows, val_rows)
    )
    network = build_densenet(len(args.labels), args)
    if args.compile:
        network.compile(mode="reduce-overhead")

    def compute_loss(x: Tensor, y: Tensor) -> Tensor:
        logits = network(x.to(args.device, non_blocking=True))
        return F.binary_cross_entropy_with_logits(logits, y.to(args.device, non_blocking=True))

    items = Items(len(rows), lambda i: (augment(images[i]), y[i]))
    train_network(items, torch.optim.Adam(network.parameters(), 1e-4), compute_loss, args)
    if val_rows:
        from sklearn.metrics import roc_auc_score

        print(roc_auc_score(val_y, run_network(network, val_rows, args)))


def run_mip_finetuning(rows: Rows, args: argparse.Namespace) -> None:
    images, augment = list(ThreadPoolExecutor().map(read_image, rows)), T.Compose([*FLIPS, TO_INPUT])
    y = torch.tensor([[float(row[label]) for label in LABELS] for row in rows])
    patients, hours = np.array([row["patient_id"] for row in rows]), np.array([float(row["hours"]) for row in rows])
    encoder = build_densenet(64, args)
    transformer, head = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), nn.Linear(64, len(LABELS))
    network = nn.ModuleList([encoder, transformer, head]).to(args.device)

    def load_sequence(i: int) -> tuple[Tensor, Tensor]:
        history = np.flatnonzero((patients == patients[i]) & (hours <= hours[i]) & (hours > hours[i] - 360))
        return torch.stack([augment(images[j]) for j in history]), y[i]

    def compute_loss(*batch: tuple[Tensor, Tensor]) -> Tensor:
        sequences, labels = zip(*batch, strict=True)
        features = encoder(torch.cat(sequences).to(args.device)).split([len(sequence) for sequence in sequences])
        logits = head(torch.stack([transformer(h)[-1] for h in features]))
        return F.binary_cross_entropy_with_logits(logits, torch.stack(labels).to(args.device))

    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    train_network(Items(len(rows), load_sequence), optimizer, compute_loss, args, collate_fn=list)


def run_moco(rows: Rows, args: argparse.Namespace) -> None:
    images = list(ThreadPoolExecutor().map(lambda row: read_image(row, 512), rows))
    blur = T.RandomApply([T.GaussianBlur(9)])
    noise = T.RandomApply([T.Lambda(lambda x: x + torch.randn(x.shape[1:]) / np.random.uniform(4, 8))])
    augment = T.Compose([T.RandomResizedCrop(224, (0.2, 1)), *FLIPS, blur, T.RandomEqualize(1), TO_INPUT, noise])
    encoder_q = build_densenet(128, args)
    encoder_k = copy.deepcopy(encoder_q).requires_grad_(False)
    if args.compile:
        encoder_q.compile()
        encoder_k.compile()
    queue = F.normalize(torch.randn(65536, 128, device=args.device))

    def compute_loss(x_q: Tensor, x_k: Tensor) -> Tensor:
        nonlocal queue
        with torch.no_grad():
            torch._foreach_lerp_(list(encoder_k.parameters()), list(encoder_q.parameters()), 0.001)
            keys = F.normalize(encoder_k(x_k.to(args.device, non_blocking=True)).float())
        queries = F.normalize(encoder_q(x_q.to(args.device, non_blocking=True)).float())
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], 1) / 0.07
        queue = torch.cat([keys, queue[: -len(keys)]])
        return -logits.log_softmax(1)[:, 0].mean()

    items = Items(len(rows), lambda i: (augment(images[i]), augment(images[i])))
    train_network(items, torch.optim.SGD(encoder_q.parameters(), 0.01, 0.9), compute_loss, args, drop_last=True)


JOBS = {
    "study": run_study,
    "predict": run_prediction,
    "ft": run_finetuning,
    "mip": run_mip_finetuning,
    "moco": run_moco,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("weights", type=Path, help="the state dict of torchvision's DenseNet-121")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true", help="run the network under autocast")
    parser.add_argument("--compile", action="store_true", help="for fine-tuning and MoCo")
    parser.add_argument("--labels", nargs="+", default=LABELS, help="for fine-tuning")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = args.job in ("ft", "moco")
    with open(args.manifest) as file:
        rows = [row | {"path": str(args.manifest.parent / row["path"])} for row in csv.DictReader(file)]
    JOBS[args.job](rows, args)


if __name__ == "__main__":
    main()
