"""Rendering HTML pages, and a run's metrics.json and report.html."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from nnattn.report import curves
from nnattn.report.progress import Status, describe_training, lock_report
from nnattn.report.summaries import format_duration, format_estimate, format_score
from nnattn_core.files import read_json, read_text, write_json, write_text
from nnattn_core.runs import Run

RUN_TEMPLATE = Path(__file__).with_name("page.html")
# The parts of report.html that change between two scorings. Escaped user text cannot contain these comments.
REGION = re.compile(r"<!-- begin (status|training) -->.*?<!-- end \1 -->", re.DOTALL)


@cache
def _create_environment(directory: Path) -> Environment:
    loader = FileSystemLoader([directory, RUN_TEMPLATE.parent])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"score": format_score, "estimate": format_estimate, "duration": format_duration}
    return environment


def write_page(path: Path, template: Path, /, **context: Any) -> None:
    """`template` may extend one in its own directory, or page.html."""
    write_text(path, _create_environment(template.parent).get_template(template.name).render(context))


def read_histories(run: Run) -> dict[str, Any]:
    return {fold.name: read_json(fold.history) for fold in run.list_folds() if fold.history.exists()}


def _render_regions(run: Run, evaluator: Any, status: Status | None, has_scores: bool) -> dict[str, str]:
    context = describe_training(run, evaluator, status) | {"width": curves.WIDTH, "height": curves.HEIGHT}
    template = _create_environment(RUN_TEMPLATE.parent).get_template("training.html")
    return {match[1]: match[0] for match in REGION.finditer(template.render(context, has_scores=has_scores))}


def write_run_report(run: Run, scores: dict[str, Any], evaluator: Any, dataset: Any, **context: Any) -> None:
    """`evaluator` is the `TaskEvaluator`, which has the template and the titles."""
    write_json(run.path / "metrics.json", scores)
    content, metric_titles = run.read(), evaluator.get_metric_titles(scores)
    context |= {"run": content, "scores": scores, "evaluator": evaluator, "metric_titles": metric_titles}
    context |= {"dataset": dataset, "name": dataset.root.resolve().name, "model": content["model"]}
    with lock_report(run):
        regions = _render_regions(run, evaluator, None, has_scores=True)
        write_page(run.report, evaluator.report_template or RUN_TEMPLATE, regions=regions, **context)


def update_run_report(run: Run, evaluator: Any, status: Status | None, name: str, model: str) -> None:
    """Replace the regions of a page with scores, or else write a preliminary page. Hold `lock_report`."""
    regions = _render_regions(run, evaluator, status, has_scores := run.has_report)
    if not has_scores:
        content = run.read() if run.exists else None
        return write_page(run.report, RUN_TEMPLATE, regions=regions, run=content, scores=None, name=name, model=model)
    if not REGION.search(page := read_text(run.report)):  # of nnattn 0.2.0
        page = page.replace("</h1>", "</h1><!-- begin status --><!-- end status -->", 1)
    write_text(run.report, REGION.sub(lambda match: regions[match[1]], page))
