"""Time how soon default fine-tuning reaches the final validation AUC of baseline.py, which trains all weights.

python -m benchmarks.time_to_auc --data nih.csv --labels effusion atelectasis --epochs 3
"""

import argparse
import re
import tempfile
from pathlib import Path

from benchmarks.speed import Benchmark
from benchmarks.timing import measure_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a manifest in which every label is known")
    parser.add_argument("--labels", nargs="+", required=True)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(argparse.Namespace(out=Path(directory), device="cpu", precision="fp32"), False)
        benchmark.write_weights()
        flags = ["--labels", *args.labels, "--epochs", args.epochs]
        peer = measure_command(*benchmark.get_peer_argv("ft", args.data.resolve()), *flags)
        flags += ["--data", args.data.resolve(), *benchmark.init_flags, *benchmark.runtime_flags, "--no-test"]
        result = measure_command("finetune_single.py", *flags, "--out", Path(directory, "run"))

    print(f"baseline.py: AUC {float(peer.output.split()[-1]):.3f} after {peer.seconds:.0f} s")
    for line, seconds in zip(result.output.splitlines(), result.line_times, strict=True):
        if match := re.match(r"(epoch \d+) .*val_auc (\S+)", line):
            print(f"{match[1]}: AUC {float(match[2]):.3f} after {seconds:.0f} s, {peer.seconds / seconds:.1f}x")


if __name__ == "__main__":
    main()
