"""`nnattn evaluate`: scoring prediction files against a reference."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnattn.engine.evaluation import DEFAULT_CONVENTION, EvaluationRequest, Match, ScoredCases, TaskEvaluator
from nnattn.engine.subgroups import read_group_table, summarise_subgroups
from nnattn.tasks import list_tasks
from nnattn_core import __version__
from nnattn_core.errors import InputError
from nnattn_core.files import validate_output_path, write_json
from nnattn_core.io.tables import write_table
from nnattn_core.outputs import OutputDirectory, require_outside_runs
from nnattn_core.outputs.summaries import require_not_summary
from nnattn_core.process_state import preserve_process_state
from nnattn_core.progress import print_status

METRICS_FILE, MATCHES_FILE, REPORT_FILE = OUTPUT_FILES = ("metrics.json", "matches.csv", "report.html")


@preserve_process_state()
def evaluate(
    predictions: str | Path,
    reference: str | Path,
    *,
    out: str | Path | None = None,
    group_by: str | Sequence[str] = (),
    group_table: str | Path | None = None,
    convention: str = DEFAULT_CONVENTION,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score detections, label maps or a 2D system's table against `reference`. Return the content of metrics.json.

    `reference` is a data set in any layout that `train` reads, a directory of labels, or a table of boxes. Classes
    match by name. `at_threshold` scores the predictions' own decisions: no threshold is chosen on these cases.

    The directory `out` receives metrics.json, matches.csv and report.html. Each column in `group_by` adds the scores
    of its values to `subgroups`. The columns are read from `group_table`, a CSV or xlsx file with a row for each case
    or patient; by default from the reference's table that has them.

    `convention` is `exact`, `nndetection` or `luna16`. `settings` holds the keys of `--set`, such as `labels`,
    `patient_pattern`, `tolerance_mm` and `positive`.
    """
    request = EvaluationRequest(Path(predictions), Path(reference), convention, settings, Path(out) if out else None)
    columns = [group_by] if isinstance(group_by, str) else group_by
    return run_evaluation(request, columns, Path(group_table) if group_table else None)[1]


def run_evaluation(
    request: EvaluationRequest, group_columns: Sequence[str], group_path: Path | None
) -> tuple[TaskEvaluator, dict[str, Any]]:
    """Return the evaluator of the predictions' task, and its scores. Arguments are checked before any case is read."""
    request = request._replace(convention=request.convention.lower())
    evaluator, table = _find_evaluator(request), read_group_table(group_columns, group_path, request.reference)
    if request.out:
        require_outside_runs(request.out)
        validate_output_path(request.out, request.reference)
        OutputDirectory(request.out, [request.predictions, *filter(None, [group_path])]).require_replaceable(
            OUTPUT_FILES
        )
    cases = evaluator.score_predictions(request)
    patients, groups = table.assign_groups(cases) if table else (cases.patients, {})
    scores = cases.summarise_cases(patients)
    if groups:
        scores["subgroups"] = summarise_subgroups(cases, patients, groups)
    if request.out:
        # The detections of a case named `metrics` are in a metrics.json that nnattn wrote.
        inputs = [request.predictions / METRICS_FILE] if "metrics" in patients else []
        _write_outputs(OutputDirectory(request.out, inputs), evaluator, cases._replace(patients=patients), scores)
    return evaluator, scores


def _find_evaluator(request: EvaluationRequest) -> TaskEvaluator:
    """Return the evaluator of the task that defines the convention, or else identifies the predictions."""
    tasks, predictions, convention = list_tasks(), request.predictions, request.convention
    task_by_convention = {name: task for task in tasks for name in task.conventions}
    if convention not in (conventions := [DEFAULT_CONVENTION, *task_by_convention]):
        raise InputError(f"--convention {convention}", "is not known", f"choose from {', '.join(conventions)}")
    if not request.reference.exists():
        raise InputError(request.reference, "does not exist", "pass a directory of labels or a table of boxes")
    if not predictions.exists():
        raise InputError(predictions, "does not exist", "pass the --out directory of `nnattn predict`")
    require_not_summary(predictions)
    # A later task takes precedence. The first task's errors describe what unidentified input lacks.
    candidates = (task for task in reversed(tasks) if task.can_evaluate(predictions))
    return (task_by_convention.get(convention) or next(candidates, tasks[0])).get_evaluator()


def _write_outputs(
    output: OutputDirectory, evaluator: TaskEvaluator, cases: ScoredCases, scores: dict[str, Any]
) -> None:
    """The page is named after `output`, since the name of a DICOM reference may be that of a patient."""
    from nnattn.report import pages  # imports matplotlib

    context = cases.build_figures(scores) | {
        "layout": "evaluation.html",
        "name": output.path.resolve().name,
        "patient_count": len(set(cases.patients.values())),
        "version": __version__,
        "metric_titles": evaluator.get_metric_titles(scores),
    }
    template = cases.template or evaluator.report_template or Path(pages.__file__).with_name("scores.html")
    output.remove_partials()
    with output.stage_files(last=REPORT_FILE) as staging:
        write_json(staging / METRICS_FILE, scores)
        write_table(staging / MATCHES_FILE, Match._fields, cases.iterate_matches(scores))
        pages.write_page(staging / REPORT_FILE, template, scores=scores, evaluator=evaluator, **context)
    print_status(f"Report: {output.path / REPORT_FILE}")
