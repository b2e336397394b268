"""Run a step of a large job without a GPU, and estimate its time on an H100.

    python -m benchmarks.dry_run 7b --ranks 64
    python -m benchmarks.dry_run 7b --lora model.micro_batch_tokens=4096
    python -m benchmarks.dry_run 7b --qlora

Memory, arithmetic, traffic and waits are counted from the real step's operations. The time is an
estimate: each kernel is taken to run at an assumed rate, and the host and the network to cost
nothing. Settings after the options go to the run.
"""

import argparse

from benchmarks import workloads
from benchmarks.dry_run.step import Measurement, measure
from nemo_mm.utils.console import set_up_logging

_PEAK_FLOPS = 989e12


def describe(found: Measurement) -> str:
    lengths, seconds = found.micro_batches, found.seconds.total()
    kinds = ", ".join(f"{kind} {own / seconds:.0%}" for kind, own in found.seconds.most_common())
    sent = ", ".join(f"{name} {size / 1e6:,.0f} MB" for name, size in found.sent.items())
    mfu = found.counted_flops / seconds / _PEAK_FLOPS
    rows = {
        "Layout": f"{found.layout}, {len(lengths)} pass(es) of up to {max(lengths):,} tokens",
        "Memory": f"{found.peak_gib:.1f} GiB; planned {found.planned_gib:.1f}",
        "Arithmetic": f"{found.flops / 1e12:,.1f} TFLOP; counted {found.counted_flops / 1e12:,.1f}",
        "Sent": sent or "nothing",
        "Waits": ", ".join(found.waits) or "none",
        "Graphs": str(found.graphs.total()),
        "Estimate": f"{seconds * 1e3:,.0f} ms a step, or {mfu:.0%} MFU, for the kernels alone; "
        f"not measured ({kinds})",
    }
    return "\n".join(f"{name:<11}{text}" for name, text in rows.items())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=workloads.MODELS)
    parser.add_argument("--ranks", type=int, default=1, help="GPUs of 80 GiB, eight to a node")
    workloads.add_adapter_options(parser)
    options, overrides = parser.parse_known_args()
    set_up_logging()
    print(describe(measure(options.model, options.ranks, [*options.adapters, *overrides])))


if __name__ == "__main__":
    main()
