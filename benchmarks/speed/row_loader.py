"""Reading a batch from the preprocessed scans and augmenting it, each with its own default transforms.

Both run on one thread, as in one worker of a loader. nnattn reads compressed files, as it does for a large data set.
"""

import numpy as np
import torch
from detectors import DetectionSetup, generate_dataset
from nndetection_host import Nndetection
from timing import BenchmarkOptions, make_timer, print_comparison, run_interleaved

from nnattn_core.data.phantom import Phantom

TARGET = 5
PATCH_LENGTH, BATCH = 96, 4
BATCHES = 6  # in a round, since chance decides how many patches are warped
PHANTOM = Phantom(shape=(160, 192, 192), spacing=(1, 1, 1), sizes=(6, 24), lesions=16, vessels=0)


def measure_row(setting: BenchmarkOptions) -> None:
    metadata, cases = generate_dataset(setting.work / "data", PHANTOM, scans=2)
    task = DetectionSetup.from_metadata(
        metadata, cases, spacing=list(PHANTOM.spacing), patch_size=[PATCH_LENGTH] * 3, batch_size=BATCH
    )
    peer, batches = Nndetection(setting, task, setting.work / "nndetection"), task.build_batches()
    batches.fits_in_memory = False
    stream = map(batches.__getitem__, range(len(batches)))
    torch.set_num_threads(1)
    try:
        with peer.start_server("load", BATCHES, OMP_NUM_THREADS=1) as peer_timer:
            nnattn_timer = make_timer(lambda: [next(stream) for _ in range(BATCHES)])
            seconds = run_interleaved({"nnattn": nnattn_timer, "peer": peer_timer}, setting.repeats or 4, warm_up=1)
    finally:
        torch.set_num_threads(setting.threads)
    work = f"Loading and augmenting {BATCH} x {PATCH_LENGTH}³"
    note = "nnattn warps half the patches, linearly; nnDetection warps about a third, cubically. Both warp masks too"
    print_comparison(work, "nnDetection's loader", np.divide(seconds["nnattn"], BATCHES), seconds["peer"], TARGET, note)
