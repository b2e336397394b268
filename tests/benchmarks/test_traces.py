"""The summary of a profiler's trace."""

from benchmarks.traces import own_seconds


def test_an_operator_is_not_charged_for_those_that_it_calls():
    spans = [("linear", 0, 5), ("mm", 0, 3), ("copy", 1, 1), ("mm", 5, 2)]
    events = [{"name": name, "ts": 1e6 * at, "dur": 1e6 * dur, "tid": 1} for name, at, dur in spans]
    assert own_seconds(events) == {"linear": 2, "mm": 4, "copy": 1}
