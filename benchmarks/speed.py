"""Each job against baseline.py, both run whole and from cold, on the same full-size synthetic images.

python -m benchmarks.speed --out runs/speed
python -m benchmarks.speed --out runs/speed --only study predict --study-sizes 600
"""

import argparse
import re
import shutil
from pathlib import Path

import numpy as np
import torch
import torchvision

from benchmarks import synthetic_cohort
from benchmarks.baseline import LABELS
from benchmarks.timing import Measurement, measure_command
from training import pretrained, runtime
from utils.tables import read_table

JOBS = ["study", "predict", "ft", "moco", "mip"]
PREDICTED_COUNT = 300
CPU_TRAINING = {"ft": (96, 32, 3), "moco": (96, 32, 3), "mip": (64, 8, 2)}  # scans, batch size and epochs
GPU_TRAINING = {"ft": (2048, 32, 3), "moco": (2048, 128, 3), "mip": (2048, 32, 3)}
SCRIPTS = {"ft": "finetune_single.py", "moco": "moco_pretrain.py", "mip": "train_mip.py"}


class Benchmark:
    def __init__(self, args: argparse.Namespace, peer_has_bf16: bool) -> None:
        self.out, self.device, self.peer_has_bf16 = args.out.resolve(), args.device, peer_has_bf16
        self.runtime_flags = ["--device", args.device, "--precision", args.precision]
        self.weights = self.out / "densenet121.pt"
        self.init_flags = ["--init", self.weights, "--scaling", "imagenet"]

    def write_weights(self) -> None:
        """ImageNet's, for an AUC. The time of a training step does not depend on them, and a GPU may be offline."""
        network = torchvision.models.densenet121()
        if self.device == "cpu":
            network.features.load_state_dict(pretrained.load_pretrained("imagenet").encoder.features.state_dict())
        torch.save(network.state_dict(), self.weights)

    def measure_peers(self, job: str, manifest: Path, *flags: object) -> dict[str, Measurement]:
        command = ["-W", "ignore", "benchmarks/baseline.py", job, manifest, self.weights, "--device", self.device]
        peers = {"fp32": measure_command(*command, *flags)}
        return peers | {"bf16": measure_command(*command, *flags, "--bf16")} if self.peer_has_bf16 else peers

    def measure_study(self, script: str, manifest: Path) -> tuple[Measurement, float]:
        """A nested sweep and its report, and the mean AUC."""
        out = manifest.with_suffix("") / script
        flags = ["--data", manifest, *self.init_flags, "--mode", "cl", "--labels", *LABELS, *self.runtime_flags]
        sweep = measure_command("sweep.py", "--out", out, "--nested", "--", script, *flags)
        report = measure_command("evaluate.py", out, "--out", out / "report")
        aucs = read_table(out / "report/metrics.csv", ["auc"]).read_numbers("auc")
        return sweep._replace(seconds=sweep.seconds + report.seconds), float(aucs.mean())

    def compare_studies(self, scan_count: int) -> None:
        manifest = synthetic_cohort.write_manifest(self.out / "cohort", scan_count)
        peers = self.measure_peers("study", manifest)
        single, auc = self.measure_study("finetune_single", manifest)
        title = f"Nested study, {scan_count:,} images; AUC {float(peers['fp32'].output):.3f}, {auc:.3f}"
        print_rows(title, peers, single)
        mip, auc = self.measure_study("train_mip", manifest)
        print_rows(f"The same with MIP, features cached; AUC {auc:.3f}", {"single-image, from cold": single}, mip)

    def compare_prediction(self) -> None:
        manifest, run = synthetic_cohort.write_manifest(self.out / "cohort", 96), self.out / "model"
        flags = ["--data", manifest, *self.init_flags, "--mode", "cl", *self.runtime_flags]
        measure_command(SCRIPTS["ft"], *flags, "--out", run)
        for scan_count in (PREDICTED_COUNT, 1):
            table = synthetic_cohort.write_scans(self.out / "cohort", scan_count)
            flags = ["--model", run, "--data", table, *self.runtime_flags, "--out", self.out / "risks.csv"]
            peers = self.measure_peers("predict", table)
            print_rows(f"predict.py, {scan_count} images", peers, measure_command("predict.py", *flags))

    def compare_training(self, job: str, variants: list[list[str]]) -> None:
        scan_count, batch_size, epochs = (CPU_TRAINING if self.device == "cpu" else GPU_TRAINING)[job]
        manifest = synthetic_cohort.write_manifest(self.out / "cohort", scan_count, split="train")
        shared_flags = ["--batch-size", batch_size, "--epochs", epochs]
        peers = {name: get_epoch_time(peer) for name, peer in self.measure_peers(job, manifest, *shared_flags).items()}
        flags = ["--data", manifest, *self.init_flags, *shared_flags, *self.runtime_flags]
        flags += ["--probe-every", 0] if job == "moco" else ["--fold", "none", "--labels", *LABELS]
        for i, variant in enumerate(variants):
            result = measure_command(SCRIPTS[job], *flags, *variant, "--out", self.out / f"{job}-{i}")
            title = f"An epoch of {' '.join([SCRIPTS[job], *variant])}, {scan_count:,} scans"
            print_rows(title, peers, get_epoch_time(result))


def get_epoch_time(result: Measurement) -> Measurement:
    """The mean time between the lines that end two epochs, so it includes whatever is saved after each."""
    lines = zip(result.output.splitlines(), result.line_times, strict=True)
    return result._replace(seconds=np.diff([time for line, time in lines if re.match("epoch [1-9]", line)]).mean())


def print_rows(title: str, peers: dict[str, Measurement], result: Measurement) -> None:
    for name, peer in peers.items():
        times = f"{peer.seconds:.2f} | {result.seconds:.2f} | {peer.seconds / result.seconds:.2f}x"
        print(f"| {title} | {name} | {times} | {peer.gigabytes:.1f} | {result.gigabytes:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new directory, which is removed afterwards")
    parser.add_argument("--study-sizes", type=int, nargs="+", default=[600, 2000], help="numbers of images")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--compile", action="store_true", help="also time MoCo with that flag")
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    device, _ = runtime.configure_device(args.device, args.precision)
    benchmark = Benchmark(args, peer_has_bf16=runtime.select_precision(device) == "bf16")
    benchmark.write_weights()
    print(f"torch {torch.__version__}; {torch.backends.cpu.get_cpu_capability()}")
    print("| Job | Against | Its s | Our s | Ratio | Its GB | Our GB |\n|---|---|---|---|---|---|---|")
    for scan_count in args.study_sizes if "study" in args.only else ():
        benchmark.compare_studies(scan_count)
    if "predict" in args.only:
        benchmark.compare_prediction()
    variants: dict[str, list[list[str]]] = {
        "ft": [[]],
        "moco": [[], *[["--compile"]] * args.compile],
        "mip": [[], ["--batching", "sequences"]],
    }
    for job in filter(args.only.__contains__, variants):
        benchmark.compare_training(job, variants[job])
    shutil.rmtree(args.out)


if __name__ == "__main__":
    main()
