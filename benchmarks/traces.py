"""Sum up a profiler's trace by operator: `python -m benchmarks.traces RUN/profile/FILE.json`."""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

_SHOWN = 14


def own_seconds(events: list[dict[str, Any]]) -> Counter[str]:
    """Return each operator's time, without that of the operators that it has called."""
    seconds, by_thread = defaultdict[str, float](float), defaultdict(list)
    for event in events:
        by_thread[event["tid"]].append(event)
    for own in by_thread.values():
        callers: list[dict[str, Any]] = []
        for event in sorted(own, key=lambda one: (one["ts"], -one["dur"])):
            while callers and callers[-1]["ts"] + callers[-1]["dur"] <= event["ts"]:
                callers.pop()
            seconds[event["name"]] += event["dur"] / 1e6
            if callers:
                seconds[callers[-1]["name"]] -= event["dur"] / 1e6
            callers.append(event)
    return Counter(seconds)


def print_shares(trace: Path) -> None:
    """Take the GPU's kernels if the trace has any, and else the CPU's operators."""
    events = json.loads(trace.read_bytes())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    events = kernels or [event for event in events if event.get("cat") == "cpu_op"]
    total = (max(one["ts"] + one["dur"] for one in events) - min(one["ts"] for one in events)) / 1e6
    seconds = own_seconds(events)
    rows = [*seconds.most_common(_SHOWN), ("between operators", total - seconds.total())]
    print(f"The step took {total:.1f} s.")
    for name, value in rows:
        print(f"{value / total:6.1%}  {name}")


if __name__ == "__main__":
    print_shares(Path(sys.argv[1]))
