"""Show an evaluation as one self-contained HTML page, with the worst answers first."""

import math
from collections.abc import Iterator
from html import escape

from nemo_mm.data.conversation import PLACEHOLDERS
from nemo_mm.data.inspection.page import PAGE_START, figures, shortened_text
from nemo_mm.evaluation.evaluator import Result
from nemo_mm.evaluation.report import Report, show

_MOST_RECORDS = 500
_THUMBNAIL_SIDE = 288
_HEAD = f"""{PAGE_START}<title>Evaluation</title>
<style>
article {{ display: flex; flex-wrap: wrap; gap: 0 1rem }}
article > h2 {{ flex-basis: 100% }}
article > div {{ max-width: 100% }}
article > table {{ flex: 1 1 24rem; align-self: start }}
table {{ border-collapse: collapse }}
th, td {{ text-align: left; vertical-align: top; padding: .3rem .6rem; overflow-wrap: normal }}
th {{ white-space: nowrap }}
article td:nth-child(2) {{ width: 100%; overflow-wrap: anywhere }}
.score, .summary td, .summary thead th {{ text-align: right; white-space: nowrap }}
.partly {{ background: #eab30844 }}
img {{ max-width: 100% }}
</style>
"""


def render_page(report: Report, model_name: str) -> str:
    heading, *rows = report.table()
    summary = "<thead><tr>" + "".join(f"<th>{escape(cell)}</th>" for cell in heading) + "</thead>"
    for name, *values in rows:
        summary += f"<tr><th>{escape(name)}</th>" + "".join(f"<td>{one}</td>" for one in values)
    metric = next((name for name, *_ in rows if name in report.results[0].scores), None)
    order = sorted(range(len(report.results)), key=lambda at: _rank(report.results[at], metric))
    more = f", and only the first {_MOST_RECORDS} are shown" if len(order) > _MOST_RECORDS else ""
    articles = "".join(_article(report, at, metric) for at in order[:_MOST_RECORDS])
    return (
        f"{_HEAD}<h1>{escape(model_name)} on {report.title}</h1>\n"
        f'<table class="summary">{summary}</table>\n'
        f"<p>The worst answers by {escape(metric or 'loss')} come first{more}.</p>\n"
        f"{articles}</html>\n"
    )


def _rank(result: Result, metric: str | None) -> tuple[float, float]:
    score = result.scores.get(metric or "")
    return math.inf if score is None else score, -result.loss


def _article(report: Report, at: int, metric: str | None) -> str:
    case = report.results[at].case
    question = case.question
    for placeholder in PLACEHOLDERS.values() if case.conversation.media() else ():
        question = question.removeprefix(f"{placeholder}\n")
    expected = case.expected or "\n".join(case.listed_answers) or str(case.box or "")
    rows = [_row("question", question), _row("expected", expected)]
    rows += _answers(report, at, metric) if case.question else ()
    media = figures(case.reader.library, case.conversation.media(), _THUMBNAIL_SIDE)
    return (
        f"<article><h2>{escape(case.place)}</h2><div>{media}</div>"
        f"<table>{''.join(rows)}</table></article>\n"
    )


def _answers(report: Report, at: int, metric: str | None) -> Iterator[str]:
    for label, results in ((report.label, report.results), ("base", report.base)):
        if not results:
            continue
        score, cell = results[at].scores.get(metric or ""), ""
        if metric and score is not None:
            style = "chosen" if score >= 1 else "rejected" if score <= 0 else "partly"
            cell = f'<td class="score {style}">{show(metric, score)}</td>'
        note = "<br><small>cut off</small>" if results[at].was_cut else ""
        yield _row(label + note, results[at].answer, cell)


def _row(label: str, text: str, score_cell: str = "") -> str:
    # A browser drops a line end that follows <pre> at once, so the text's own gets one before it.
    return f"<tr><th>{label}</th><td><pre>\n{shortened_text(text)}</pre></td>{score_cell}</tr>"
