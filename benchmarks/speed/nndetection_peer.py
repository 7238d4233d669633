"""nnDetection 0.1's Retina U-Net, run by its own interpreter: python nndetection_peer.py ACTION DIRECTORY.

DIRECTORY holds `design.json` and the scans from `nndetection_host.py`. All classes are nnDetection's. Only the plan
is given, since its planner needs a GPU, and steps are taken without Lightning's trainer.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from time import perf_counter
from typing import Any, Callable, Iterator

import numpy as np
import torch
from hydra import compose, initialize_config_module
from loguru import logger
from nndet.inference.helper import predict_dir
from nndet.inference.sweeper import BoxSweeper
from nndet.io.crop import ImageCropper
from nndet.io.datamodule.bg_module import Datamodule
from nndet.io.load import load_pickle, save_pickle, unpack_dataset
from nndet.io.paths import get_paths_from_splitted_dir
from nndet.planning.experiment.v001 import D3V001
from nndet.ptmodule.retinaunet.v001 import RetinaUNetV001
from omegaconf import OmegaConf
from timed_training import CANDIDATES, MIN_SCORE, take_step, train_for

SWEPT_CASES = 12


def make_plan(design: dict[str, Any]) -> dict[str, Any]:
    """Our channels at each of our strides, after a stage at full resolution; the rest in its planner's proportions."""
    start, totals = design["channels"][0] // 2, np.cumprod(design["strides"], 0)
    levels = range(design["first_level"], len(totals))
    # Two sizes an axis give 8 anchors a cell; its usual 27 would make the head the widest layer.
    # Its boxes are a voxel longer than exact ones.
    sizes = np.array(design["object_sizes"])[[0, -1]] + 1
    anchors = np.array([sizes * totals[level] / totals[levels[0]] for level in levels])
    patch, scans = -(-np.array(design["patch_size"]) // totals[-1]) * totals[-1], design["scans"]
    return {
        "patch_size": patch,
        "batch_size": design["batch_size"],
        "architecture": {
            "dim": 3,
            "in_channels": len(scans),
            "classifier_classes": design["classes"],
            "seg_classes": design["classes"],
            "start_channels": start,
            "max_channels": design["channels"][-1],
            "fpn_channels": 4 * start,
            "head_channels": 4 * start,
            "conv_kernels": [design["kernels"][0], *design["kernels"]],
            "strides": design["strides"],
            "decoder_levels": [level + 1 for level in levels],
            "topk_candidates": CANDIDATES,
            "score_thresh": MIN_SCORE,
        },
        "anchors": dict(zip(("width", "height", "depth"), anchors.transpose(2, 0, 1).tolist())),
        "network_dim": 3,
        "data_identifier": "data",
        "target_spacing": np.array(design["spacing"]),
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "do_dummy_2D_data_aug": patch.max() / patch.min() > 3,
        "resample_anisotropy_threshold": 3,
        "num_modalities": len(scans),
        "normalization_schemes": {n: "CT" if scan["name"] == "CT" else "nonCT" for n, scan in enumerate(scans)},
        "use_mask_for_norm": {n: scan["masked"] for n, scan in enumerate(scans)},
        "dataset_properties": {"intensity_properties": {n: scan["foreground"] for n, scan in enumerate(scans)}},
    }


class Peer:
    def __init__(self, directory: Path) -> None:
        self.directory, self.design = directory, json.loads((directory / "design.json").read_text())
        self.plan, self.data = make_plan(self.design), directory / "preprocessed" / "data"
        with initialize_config_module(config_module="nndet.conf", version_base="1.1"):
            config = compose("config.yaml", overrides=["augment_cfg.multiprocessing=False"])
        self.config = {key: OmegaConf.to_container(config[key], resolve=True) for key in config if key.endswith("_cfg")}
        np.random.seed(self.design["seed"])
        torch.manual_seed(self.design["seed"])
        self.module = RetinaUNetV001(self.config["model_cfg"], self.config["trainer_cfg"], self.plan)

    def _start_loader(self) -> Iterator[dict[str, Any]]:
        """Crop, resample and unpack the training scans, and start the loader."""
        processes, cropped = torch.get_num_threads(), self.directory / "cropped"
        cases = get_paths_from_splitted_dir(self.plan["num_modalities"], self.directory)
        ImageCropper(processes, cropped).run_cropping(cases, copy_gt_data=False)
        preprocessor = D3V001.create_preprocessor(self.plan)
        preprocessor.run([self.plan["target_spacing"]], ["data"], cropped, self.data.parent, processes)
        unpack_dataset(self.data / "imagesTr", processes)
        save_pickle([{"train": self.design["train"], "val": []}], self.data.parent / "splits_final.pkl")
        data = Datamodule(self.plan, self.config["augment_cfg"], self.data / "imagesTr")
        data.setup()
        return data.train_dataloader()

    def _build_optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.module.configure_optimizers()[0][0]
        for group in optimizer.param_groups:  # its scheduler has lowered the rate for a warm-up
            group["lr"] = group["initial_lr"]
        return optimizer

    def _predict_directory(self, source: str, target: str, **options: Any) -> None:
        loaded = [{"model": self.module}]
        options.update(model_fn=lambda *_: loaded, num_tta_transforms=1, device="cpu")
        (self.directory / target).mkdir(exist_ok=True)
        predict_dir(self.data / source, self.directory / target, self.config, self.plan, self.directory, **options)

    def train(self) -> None:
        batches, module = self._start_loader(), self.module
        steps = train_for(
            self.design["seconds"], self._build_optimizer(), lambda n: module.training_step(next(batches), n)["loss"]
        )
        torch.save(module.state_dict(), self.directory / "weights.pt")
        save_pickle(self._run_sweep(), self.directory / "swept.pkl")
        (self.directory / "steps.txt").write_text(str(steps))

    def _run_sweep(self) -> dict[str, Any]:
        """Its search for the ensembler's settings, on training cases, since the held-out ones are reported."""
        cases = self.design["train"]
        self._predict_directory("imagesTr", "sweep", case_ids=cases[:: 1 + len(cases) // SWEPT_CASES], save_state=True)
        D3V001.create_labels_tr_preprocessed(self.data, 3, 0)
        names, ensembler = list(map(str, range(self.design["classes"]))), self.module.get_ensembler_cls("boxes", 3)
        directories = self.directory / "sweep", self.data / "labelsTr"
        return BoxSweeper(names, *directories, self.module.eval_score_key, ensembler).run_postprocessing_sweep()

    def predict(self) -> None:
        """From `imagesTs` to `found`, by the two calls that `nndet_predict` makes."""
        self.module.load_state_dict(torch.load(self.directory / "weights.pt"))
        self.plan["inference_plan"] = load_pickle(self.directory / "swept.pkl")
        D3V001.run_preprocessing_test(self.data.parent, self.directory, self.plan)
        self._predict_directory("imagesTs", "found", restore=True)

    def step(self) -> None:
        batch, optimizer = next(self._start_loader()), self._build_optimizer()
        run_timing_server(lambda: take_step(optimizer, self.module.training_step(batch, 0)["loss"]))

    def load(self) -> None:
        batches = self._start_loader()
        run_timing_server(lambda: next(batches))


def run_timing_server(work: Callable[[], Any]) -> None:
    """Do the work as often as each line of the input says, and answer with its mean seconds."""
    for line in sys.stdin:
        start = perf_counter()
        for _ in range(int(line)):
            work()
        print(f"\nseconds {(perf_counter() - start) / int(line)}", flush=True)


if __name__ == "__main__":
    logger.remove()
    getattr(Peer(Path(sys.argv[2])), sys.argv[1])()
