"""The prediction loop of all tasks."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any

import torch

from nnattn.engine.failures import Failure
from nnattn.engine.prediction import TaskPredictor, measure_file_bytes
from nnattn.engine.results import PredictionCase
from nnattn.launch.sharding import map_sharded
from nnattn_core.device import tune_convolutions
from nnattn_core.errors import InputError, Problem, Problems
from nnattn_core.outputs import OutputDirectory
from nnattn_core.progress import print_status
from nnattn_core.training import ranks


def predict_cases(
    predictors: Sequence[TaskPredictor],
    cases: Sequence[PredictionCase],
    output_directory: Path,
    title: str = "Predicting",
    inputs: Iterable[Path] = (),
    input_problems: Problems | None = None,
) -> tuple[list[Path], Problems]:
    """Predict `cases` on all ranks, with one predictor for each local device. Return the files and the failed cases.

    `inputs` are protected from being replaced, as are the cases' paths. `input_problems` are those of `find_cases`.
    """
    predictor, problems = predictors[0], input_problems or Problems()

    def open_output() -> tuple[OutputDirectory, Path, int]:
        output, staging = stack.enter_context(predictor.writer.open_output(output_directory, cases, inputs))
        return output, staging, predictor.batch_size

    def finish_output() -> tuple[list[Path], Problems]:
        receipts = [receipt for batch_receipts, _ in outcomes for receipt in batch_receipts]
        failures = [Failure(None, problem) for problem in problems.items]
        failures += [failure for _, batch_failures in outcomes for failure in batch_failures]
        problems.items = [failure.problem for failure in failures]
        paths = predictor.writer.finish_output(output, staging, receipts, failures)
        ensemble, directory = ", ".join(predictor.fold_names), paths[0].parent if paths else output_directory
        print_status(f"Predicted {len(receipts)} of {len(cases)} case(s) with fold {ensemble} into {directory}")
        return paths, problems

    def cancel_batches() -> None:
        for item in predictors:
            item.cancel_batches()

    with ExitStack() as stack:
        stack.enter_context(tune_convolutions())
        # Rank zero sets the batch size, so that the batches and their rounding do not depend on the world size.
        output, staging, batch_size = ranks.broadcast_from_rank_zero(open_output)
        workers = [(partial(_process_batch, item, output, staging), item.device) for item in predictors]
        workers = list(islice(cycle(workers), predictor.count_threads(cases, len(workers))))
        batches = list(batched(cases, batch_size))  # noqa: B911 (Python 3.12 has no `strict`)
        outcomes = map_sharded(title, workers, batches, measure_file_bytes if batch_size == 1 else len, cancel_batches)
        return ranks.broadcast_from_rank_zero(finish_output)


def _process_batch(
    predictor: TaskPredictor, output: OutputDirectory, staging: Path, cases: Sequence[PredictionCase]
) -> tuple[list[Any], list[Failure]]:
    """Predict and write `cases`. Return the writer's receipts, and the failures of the other cases."""
    receipts, failures, pending = [], list[Failure](), list(cases)
    try:
        for result in predictor.predict_batch(cases):
            problems = Problems()
            with problems.collect_errors():
                if isinstance(result, InputError):
                    raise result
                receipts.append(predictor.writer.write_result(result, output, staging))
            case = pending.pop(0)
            failures += [Failure(case.id, problem, case.list_files()) for problem in problems.items]
    except InputError as error:
        failures += [Failure(case.id, problem, case.list_files()) for case in pending for problem in error.problems]
    except (MemoryError, RuntimeError) as error:
        # torch has no exception class for a failed allocation on the CPU.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        for case in pending:
            location = str(case.paths[0]) if case.paths else case.id
            problem = Problem(location, "needs more memory than is free", "crop it, or use a larger machine")
            failures.append(Failure(case.id, problem, case.list_files()))
    return receipts, failures
