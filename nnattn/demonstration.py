"""`nnattn demo`."""

from pathlib import Path
from typing import Any

from nnattn.evaluation import evaluate
from nnattn.prediction import predict
from nnattn.training import train
from nnattn_core.data.phantom import Phantom
from nnattn_core.outputs import OutputDirectory
from nnattn_core.process_state import preserve_process_state
from nnattn_core.progress import print_status


@preserve_process_state()
def demo(out: str | Path = "nnattn_demo", *, time: str | float = "2m") -> dict[str, Any]:
    """Generate a phantom dataset in `out`, train one fold on it and predict its test scans. Return their metrics.

    `time` is the training's duration, such as `90s` or `10m`; a number is in seconds.
    """
    out = Path(out)
    dataset, run, predictions = out / "Task000_Phantom", out / "run", out / "predictions"
    if not (dataset / "dataset.json").exists():
        print_status(f"Making a phantom in {dataset}")
        with OutputDirectory(dataset).stage_files(last="dataset.json", is_dataset=True) as staging:
            Phantom().write(staging, training=80, test=18)
    train(dataset, out=run, folds=0, time=time, cache=out / "cache")
    predict(run, dataset / "imagesTs", out=predictions)
    scores = evaluate(predictions, dataset / "labelsTs")
    print_status(f"Open {run / 'report.html'} in a browser. The phantom's test scans score:")
    return scores
