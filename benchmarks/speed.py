"""Time each job against baseline.py, on the same synthetic images.

python -m benchmarks.speed --out runs/speed
python -m benchmarks.speed --out runs/speed --only study predict --sizes small
"""

import argparse
import itertools
import shutil
from pathlib import Path

import torch
import torchvision

import models
from benchmarks import synthetic_cohort
from benchmarks.baseline import LABELS
from benchmarks.timing import Measurement, measure_command, measure_epochs
from utils import devices
from utils.tables import read_table

SCAN_COUNTS = {  # by size and job
    "small": {"study": 150, "predict": 3, "ft": 32, "moco": 32, "mip": 16},
    "large": {"study": 900, "predict": 400, "ft": 160, "moco": 96, "mip": 40},
}
CPU_BATCH_SIZES = {"ft": 32, "moco": 32, "mip": 8}
GPU_TRAINING = {"ft": (4096, 32), "moco": (4096, 128), "mip": (2048, 32)}  # the scan count and the batch size
SCRIPTS = {"ft": "finetune_single.py", "moco": "moco_pretrain.py", "mip": "train_mip.py"}


class Benchmark:
    def __init__(self, args: argparse.Namespace, peer_has_bf16: bool) -> None:
        self.out, self.device, self.peer_has_bf16 = args.out.resolve(), args.device, peer_has_bf16
        self.runtime_flags = ["--device", args.device, "--precision", args.precision]
        self.weights = self.out / "densenet121.pt"
        self.init_flags = ["--init", self.weights, "--scaling", "imagenet"]

    def write_weights(self) -> None:
        """An AUC needs ImageNet's weights. A training step's time does not, and a GPU may be offline."""
        network = torchvision.models.densenet121()
        if self.device == "cpu":
            network.features.load_state_dict(models.load_encoder("imagenet").features.state_dict())
        torch.save(network.state_dict(), self.weights)

    def get_peer_argv(self, job: str, manifest: Path) -> list[object]:
        return ["-W", "ignore", "benchmarks/baseline.py", job, manifest, self.weights, "--device", self.device]

    def measure_peers(self, job: str, manifest: Path) -> dict[str, Measurement]:
        argv = self.get_peer_argv(job, manifest)
        peers = {"fp32": measure_command(*argv)}
        return peers | {"bf16": measure_command(*argv, "--bf16")} if self.peer_has_bf16 else peers

    def compare_studies(self, scan_count: int) -> None:
        """Time a nested sweep and its report. The title has the peer's mean AUC, and then ours."""
        manifest = synthetic_cohort.write_manifest(self.out / "cohort", scan_count)
        peers = self.measure_peers("study", manifest)
        out = manifest.with_suffix("") / "sweep"  # its cache starts empty
        flags = ["--data", manifest, *self.init_flags, "--mode", "cl", "--labels", *LABELS, *self.runtime_flags]
        sweep = measure_command("sweep.py", "--out", out, "--nested", "--", "finetune_single", *flags)
        report = measure_command("evaluate.py", out, "--out", out / "report")
        auc = read_table(out / "report/metrics.csv", ["auc"]).read_numbers("auc").mean()
        title = f"Nested study, {scan_count:,} images; AUC {float(peers['fp32'].output):.3f}, {auc:.3f}"
        print_rows(title, peers, sweep._replace(seconds=sweep.seconds + report.seconds))

    def compare_prediction(self, scan_count: int) -> None:
        manifest, run = synthetic_cohort.write_manifest(self.out / "cohort", 96), self.out / "model"
        flags = ["--data", manifest, *self.init_flags, "--mode", "cl", *self.runtime_flags]
        measure_command(SCRIPTS["ft"], *flags, "--out", run)
        table = synthetic_cohort.write_scans(self.out / "cohort", scan_count)
        flags = ["--model", run, "--data", table, *self.runtime_flags, "--out", self.out / "risks.csv"]
        peers = self.measure_peers("predict", table)
        print_rows(f"predict.py, {scan_count} images", peers, measure_command("predict.py", *flags))
        if self.device == "cpu":
            result = measure_command("-m", "benchmarks.python_interface", run, table)
            print_rows(f"From Python, {scan_count} images", peers, result)

    def compare_training(self, job: str, cpu_scan_count: int, is_compiled: bool) -> None:
        """Time an epoch with default flags, and with --freeze-stages 0, which does the same work as the peer."""
        is_cpu = self.device == "cpu"
        scan_count, batch_size = (cpu_scan_count, CPU_BATCH_SIZES[job]) if is_cpu else GPU_TRAINING[job]
        manifest = synthetic_cohort.write_manifest(self.out / "small-cohort", scan_count, "train", size=(512, 512))
        shared_flags = ["--batch-size", batch_size, "--epochs", 2 if is_cpu else 3]
        peers = {"fp32": [], "bf16": ["--bf16"]} if self.peer_has_bf16 else {"fp32": list[str]()}
        if not is_cpu and job != "ft" and self.peer_has_bf16:  # its batches are large, so bf16 is faster
            del peers["fp32"]
        variants = {
            "ft": ["", "--freeze-stages 0"],
            "moco": ["", "--recipe paper --mlp"],
            "mip": ["", "--freeze-stages 0 --batching sequences"],
        }[job]
        if is_compiled and job != "mip":
            peers["compiled"] = [*list(peers.values())[-1], "--compile"]
            variants.append(f"{variants[-1]} --compile")

        peer_argv = [*self.get_peer_argv(job, manifest), *shared_flags]
        argv = [SCRIPTS[job], "--data", manifest, *self.init_flags, *shared_flags, *self.runtime_flags]
        argv += ["--probe-every", 0] if job == "moco" else ["--fold", "none", "--labels", *LABELS]
        commands = [[*peer_argv, *flags] for flags in peers.values()]
        for i, flags in enumerate(variants):
            commands.append([*argv, *flags.split(), "--out", self.out / f"{job}-{scan_count}-{i}"])
        results = measure_epochs(commands, start_together=not is_cpu and job != "mip")
        for flags, result in zip(variants, results[len(peers) :], strict=True):
            title = f"An epoch of {SCRIPTS[job]} {flags}, {scan_count:,} scans"
            print_rows(title, dict(zip(peers, results, strict=False)), result)


def print_rows(title: str, peers: dict[str, Measurement], result: Measurement) -> None:
    for name, peer in peers.items():
        times = f"{peer.seconds:.2f} | {result.seconds:.2f} | {peer.seconds / result.seconds:.2f}x"
        print(f"| {title} | {name} | {times} | {peer.gigabytes:.1f} | {result.gigabytes:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new directory, which is removed afterwards")
    parser.add_argument("--sizes", nargs="+", choices=SCAN_COUNTS, default=list(SCAN_COUNTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--only", nargs="+", choices=SCAN_COUNTS["small"], default=list(SCAN_COUNTS["small"]))
    parser.add_argument("--compile", action="store_true", help="also time fine-tuning and MoCo compiled, on both sides")
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    device, _ = devices.configure_device(args.device, args.precision)
    benchmark = Benchmark(args, peer_has_bf16=devices.select_precision(device) == "bf16")
    benchmark.write_weights()
    print(f"torch {torch.__version__}; {torch.backends.cpu.get_cpu_capability()}")
    print("| Job | Against | Its s | Our s | Ratio | Its GB | Our GB |\n|---|---|---|---|---|---|---|")
    for job, size in itertools.product(args.only, args.sizes):
        scan_count = SCAN_COUNTS[size][job]
        if job == "study":
            benchmark.compare_studies(scan_count)
        elif job == "predict":
            benchmark.compare_prediction(scan_count)
        else:
            benchmark.compare_training(job, scan_count, args.compile)
    shutil.rmtree(args.out)


if __name__ == "__main__":
    main()
