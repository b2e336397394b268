"""Print data reports and samples on the console. Users' text is never read as markup."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from nemo_mm.data.inspection.excerpts import describe_template, id_rows
from nemo_mm.data.inspection.show import Shown
from nemo_mm.data.records import Problem
from nemo_mm.utils.console import printable, show

_COLOURS = {
    "plain": "",
    "trained": "bold green",
    "chosen": "bold green",
    "rejected": "bold red",
    "media": "blue",
}
_BAR_WIDTH = 40


def print_sample(shown: Shown, with_ids: bool = False) -> None:
    console, text = Console(soft_wrap=not sys.stdout.isatty()), Text()
    for span in shown.spans():
        is_marked = span.style not in ("plain", "media") and (
            console.no_color or not console.color_system
        )
        text.append(printable(f"⟦{span.text}⟧" if is_marked else span.text), _COLOURS[span.style])
    console.print(Text(printable(shown.title), "underline"), text, sep="\n")
    for name, ids in id_rows(shown.sample) if with_ids else ():
        show(f"{name:<9}{ids}")
    print()


def print_report(report: dict[str, Any]) -> None:
    for problem in report["problems"]:
        show(str(Problem(**problem)))
    left_out = sum(problem["left_out"] for problem in report["problems"])
    bad = len(report["problems"]) - left_out
    unread = Counter[str]()
    for field in report["unread"]:
        unread[field["name"]] += field["records"]
    rows = [
        (
            "Records",
            f"{report['total']:,}: {report['usable']:,} usable, {bad:,} bad, {left_out:,} left out",
        ),
        ("Datasets", ", ".join(_datasets(report))),
        *((name.title(), _counts(report[name])) for name in ("formats", "repairs")),
        ("Media", _counts({f"records with {k}": n for k, n in report["media"].items() if n})),
        _answers(report),
        ("Unread", _counts(unread)),
        *(("Warning", text) for text in report["warnings"]),
        ("Template", describe_template(report["template"])),
        *(_measurements(report) if report["usable"] else ()),
        (
            "Result",
            f"Training would stop. {report['would_stop']}"
            if report["would_stop"]
            else "Ready to train.",
        ),
    ]
    if report["problems"]:
        print()
    show("\n".join(f"{name:<10}{text}" for name, text in rows))


def _answers(report: dict[str, Any]) -> tuple[str, str]:
    if report["reward_columns"] and not any(report["answers"].values()):
        return "Columns", f"for the rewards: {_counts(report['reward_columns'])}"
    return "Answers", ", ".join(f"{count:,} {kind}" for kind, count in report["answers"].items())


def _datasets(report: dict[str, Any]) -> Iterator[str]:
    for name, count in report["datasets"].items():
        use = " to validate" if name in report["validation_datasets"] else ""
        yield f"{name} ({count:,}{use})"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items()) or "none"


def _measurements(report: dict[str, Any]) -> list[tuple[str, str]]:
    lengths, ranks = report["lengths"], report["data_parallel_ranks"]
    tallest = max(bar["count"] for bar in lengths["histogram"])
    bars = [
        (
            "",
            f"{bar['from']:>6}"
            + (f" to {bar['to']:<6}" if bar["to"] > bar["from"] else "")
            + f" {'#' * -(-_BAR_WIDTH * bar['count'] // tallest)} {bar['count']:,}",
        )
        for bar in lengths["histogram"]
    ]
    excess = report["busiest_rank"] - 1
    balance = f"; the busiest of {ranks} ranks has {excess:.1%} more work than the mean"
    trained = (
        [("Trained", f"{report['trained_share']:.1%} of the tokens")]
        if report["trained_share"]
        else []
    )
    return [
        (
            "Tokens",
            "min {min}, median {median}, 95% up to {p95}, max {max}, media included".format(
                **lengths
            ),
        ),
        *bars,
        ("Cut", f"{report['cut_share']:.1%} of the samples, by model.encoder_seq_length"),
        *trained,
        (
            "Packing",
            f"{report['packing_efficiency']:.1%} of the computed tokens are real"
            + (balance if ranks > 1 else ""),
        ),
    ]
