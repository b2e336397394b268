"""Train under torchrun or srun: `torchrun --nproc-per-node 8 scripts/train_neva.py +conf=NAME`."""

import sys

from nemo_mm.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
