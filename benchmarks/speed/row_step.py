"""One training step on a batch that is loaded already: forward, losses, backward and the optimiser's update.

nnDETR's step includes its masks.

All three have the same channels at each stride. Only nnDetection has a stage at full resolution too, by its design.
"""

from contextlib import ExitStack

from detectors import (
    MONAI,
    NNDETECTION,
    DetectionSetup,
    count_detector_flop,
    generate_dataset,
    import_monai_peer,
    report_skipped,
    require_peers,
)
from nndetection_host import Nndetection
from timed_training import take_step
from timing import BenchmarkOptions, format_utilisation, make_timer, print_comparison, run_interleaved

from nnattn_core.data.phantom import Phantom
from nnattn_core.process_state import configure_malloc
from nndet_detr.pipeline.fitting import build_step_module

TARGETS = {NNDETECTION: 5, MONAI: 2}
PATCH_LENGTHS = (64, 128)
BATCH = 2
PHANTOM = Phantom(shape=(128, 128, 128), spacing=(1, 1, 1), sizes=(6, 24), lesions=16, vessels=0)


def measure_row(setting: BenchmarkOptions) -> None:
    configure_malloc(of_any_size=True)  # as `nnattn train` does; MONAI runs in this process too
    metadata, cases = generate_dataset(setting.work / "data", PHANTOM, scans=2)
    for patch_length in PATCH_LENGTHS:
        task = DetectionSetup.from_metadata(
            metadata, cases, spacing=list(PHANTOM.spacing), patch_size=[patch_length] * 3, batch_size=BATCH
        )
        _compare_steps(setting, task, patch_length)
    configure_malloc()


def _compare_steps(setting: BenchmarkOptions, task: DetectionSetup, patch_length: int) -> None:
    module, batch = build_step_module(task.detector, [0]), task.build_batches()[0]

    def run_nnattn_step() -> None:
        module.advance_schedule()
        module.run_step(batch)

    steps = {"nnattn": make_timer(run_nnattn_step)}
    with ExitStack() as stack:
        with report_skipped(NNDETECTION):
            peer = Nndetection(setting, task, setting.work / f"nndetection_{patch_length}")
            steps[NNDETECTION] = stack.enter_context(peer.start_server("step", count=1))
        with report_skipped(MONAI):
            monai = import_monai_peer()
            detector = monai.build_detector(task.build_design())
            optimizer = monai.build_optimizer(detector)
            steps[MONAI] = make_timer(lambda: take_step(optimizer, monai.compute_loss(detector, *batch)))
        require_peers(steps)
        seconds = run_interleaved(steps, setting.repeats or (9 if patch_length < 100 else 3), warm_up=1)
    nnattn_seconds, plan = seconds.pop("nnattn"), task.detector.plan
    flop = BATCH * count_detector_flop(task.detector, backward=True)
    note = f"Channels {plan.channels}, {plan.queries} queries; {format_utilisation(flop, nnattn_seconds)}"
    for name, peer_seconds in seconds.items():
        print_comparison(
            f"Detector step, {BATCH} x {patch_length}³", name, nnattn_seconds, peer_seconds, TARGETS[name], note
        )
