"""Run a script as the command `cxr-prognosis SCRIPT [flags]`."""

import importlib
import os
import sys

SCRIPTS = ("demo", "prepare", "moco_pretrain", "finetune_single", "train_mip", "predict", "evaluate", "sweep")


def main() -> None:
    command_name = sys.argv[1] if len(sys.argv) > 1 else ""
    script = command_name.removesuffix(".py").replace("-", "_")
    if script not in SCRIPTS:
        print(f"usage: cxr-prognosis {{{','.join(SCRIPTS)}}} [flags]\nEach takes --help. Research use only.")
        sys.exit(0 if command_name in ("-h", "--help") else 2)
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))  # the scripts import their siblings by bare name
    sys.argv[:2] = [f"cxr-prognosis {script}"]
    importlib.import_module(script).main()


if __name__ == "__main__":
    main()
