"""Training one fold on two ranks, with gloo over the loopback interface."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

import nnattn
from nnattn.engine.context import build_training_context
from nnattn.launch.scheduling import resolve_training_config
from nnattn_classify.phantom import write_pairs
from nnattn_core.data.objects import ObjectRule
from nnattn_core.plans import Budget
from nnattn_core.runs import Run
from nnattn_core.training import launching, loop, ranks
from nnattn_core.training.launching import Launch, detect_launch, init_process_group
from nndet_detr.losses import denoising
from nndet_detr.losses.targets import pad_targets
from nndet_detr.pipeline import fitting
from nndet_detr.pipeline.detector import Detector
from nndet_detr.pipeline.sampling import BatchDataset
from nnunet_ag import trainer as gated
from nnunet_ag.pipeline.trainer_adapter import TrainerAdapter
from tests.helpers import TESTS_DIRECTORY, TINY, build_tiny_plan, write_blobs
from tests.nnattn_core.training.test_loop import RandomBatches, train_weights

CPU, TIMEOUT_SECONDS = torch.device("cpu"), 900
TRAIN_OPTIONS = {"folds": 0, "steps": 6, "settings": TINY, "device": "cpu"}
UNET = {"patch_size": [16, 16, 16], "batch_size": 3, "channels": [4, 8, 8]}
PRELOADED = [
    "nnattn.training",
    "torch._dynamo",
    "pytest",
    "hypothesis",
    "timm",
    "lightning",
    "matplotlib.backends.backend_agg",
]
PRELOADED += [f"nnattn.tasks.{kind}.training" for kind in ("detection", "segmentation", "classification")]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "NNATTN_PRECISION": "float32"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def _run_as_rank(rank, port, cache, connection, work):
    """Run `work` with the environment variables that srun sets."""
    slurm = {"PROCID": rank, "LOCALID": rank, "STEP_NUM_TASKS": 2, "JOB_ID": 1, "STEP_ID": 0, "STEP_NODELIST": "unused"}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})
    os.environ.update(LOOPBACK, MASTER_PORT=str(port), NNATTN_CACHE=cache)
    torch.set_num_threads(1)
    try:
        connection.send(work())
    except (nnattn.InputError, KeyboardInterrupt, NotImplementedError) as error:
        connection.send(error)


def run_on_two_ranks(work, *arguments, **options):
    """Return each rank's result, or its exception, or else its exit code."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    common_arguments, pipes = (find_free_network_port(), os.environ["NNATTN_CACHE"]), [context.Pipe(), context.Pipe()]
    work = partial(work, *arguments, **options)
    processes = [context.Process(target=_run_as_rank, args=(n, *common_arguments, pipes[n][1], work)) for n in range(2)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(TIMEOUT_SECONDS)
        assert not any(process.is_alive() for process in processes), "a process hangs"
    finally:
        for process in processes:
            process.kill()
    return [pipe.recv() if pipe.poll() else process.exitcode for (pipe, _), process in zip(pipes, processes)]


@contextmanager
def simulate_single_process():
    with patch.object(ranks, "state", ranks.DistributedState()):
        yield


def compute_step_gradients(module, batch, directory):
    """Return the losses and gradients of the first training step, from weights that are all non-zero."""
    generator, gradients_by_name = torch.Generator().manual_seed(0), {}
    for weight in module.network.parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    parameters = dict(module.network.named_parameters())
    module.optimizer_step = lambda: gradients_by_name.update(
        {name: weight.grad.clone() for name, weight in parameters.items() if weight.grad is not None}
    )
    module.config = replace(module.config, steps=1)
    return loop.fit(module, [batch], CPU, directory / "unwritten", "")["losses"][0], gradients_by_name


def assert_equal_to_single_process(compute_gradients, ignored_prefixes=()):
    losses, actual = compute_gradients()
    with simulate_single_process():
        expected_losses, expected = compute_gradients()
    assert losses == pytest.approx(expected_losses, rel=1e-4, abs=1e-6)
    assert actual.keys() - {name for name in actual if name.startswith(ignored_prefixes)} == expected.keys()
    max_gradient = max(gradient.abs().max() for gradient in expected.values())
    assert max_gradient > 0
    for name, gradient in expected.items():
        torch.testing.assert_close(actual[name], gradient, rtol=1e-3, atol=1e-4 * max_gradient, msg=name)


def _check_detector_gradients(directory):
    generator = torch.Generator().manual_seed(0)
    patches = torch.randn(3, 1, 16, 24, 32, generator=generator)
    corners = 8 * torch.rand(3, 3, 3, generator=generator)
    boxes = torch.cat([corners, corners + 3 + 4 * torch.rand(3, 3, 3, generator=generator)], -1)

    def compute_gradients(model, counts):
        detector = Detector(build_tiny_plan(model), [None], ObjectRule({1: "a", 2: "b"}))
        local_indices = list(ranks.get_local_shard(range(3)))
        targets = pad_targets(
            [boxes[n, : counts[n]] for n in local_indices], [torch.arange(counts[n]) % 2 for n in local_indices]
        )
        batch = patches[local_indices], targets, torch.ones(len(local_indices), 3)
        return compute_step_gradients(fitting.build_step_module(detector, [0]), batch, directory)

    # Each rank would draw different noise.
    with init_process_group(), patch.multiple(denoising, BOX_NOISE=0, CLASS_NOISE=0):
        for model in ("nndetr", "dino", "conditional-detr", "detr"):
            for counts in ((2, 1, 0), (1, 0, 3), (0, 0, 0)):
                assert_equal_to_single_process(partial(compute_gradients, model, counts))
    return "equal"


def test_detector_gradients_equal_those_of_the_global_batch(tmp_path):
    assert run_on_two_ranks(_check_detector_gradients, tmp_path) == ["equal"] * 2


def plan_model(dataset, output_directory, model, step_count, settings):
    arguments = {"dataset": dataset, "out": output_directory, "model": model, "folds": 0, "steps": step_count}
    context = build_training_context(resolve_training_config(arguments | {"settings": settings}), CPU)
    return context, context.trainer.plan_model(context.dataset.metadata, Budget(False, steps=step_count))


def build_unet_model(dataset, directory, batch_dice):
    _, planned = plan_model(dataset, directory / "unused", "attention-unet", 1, UNET)
    plan, model = planned.plan, planned.spec
    model.plans["configurations"]["3d_fullres"]["batch_dice"] = batch_dice
    return plan, model


def build_unet_batch():
    generator, local_indices = torch.Generator().manual_seed(0), list(ranks.get_local_shard(range(3)))
    images = torch.randn(3, 1, 16, 16, 16, generator=generator)
    labels = (images > 0).short() * torch.tensor([1, 2, 0]).view(3, 1, 1, 1, 1)
    return images[local_indices], [labels[local_indices], labels[local_indices][..., ::2, ::2, ::2]]


def _check_unet_gradients(dataset, directory):
    def compute_gradients(plan, model):
        adapter = TrainerAdapter(model)
        with loop.seed_initialisation([0]):
            module = loop.StepModule(model.build_network(True), adapter.compute_losses, plan)
        return compute_step_gradients(module, build_unet_batch(), directory)

    with init_process_group():
        for batch_dice in (True, False):
            plan, model = build_unet_model(dataset, directory, batch_dice)
            # With several ranks, nnU-Net gives its coarsest output a loss weight of 1e-6 instead of 0.
            assert_equal_to_single_process(
                partial(compute_gradients, plan, model), ignored_prefixes=("decoder.seg_layers.0",)
            )
        adapter = TrainerAdapter(model)
    return adapter.defaults.batch_size, adapter.defaults.foreground_fraction


def test_unet_gradients_equal_those_of_the_global_batch(dataset, tmp_path):
    assert run_on_two_ranks(_check_unet_gradients, dataset, tmp_path) == [(2, 0), (1, 1)]


def _check_classifier_gradients(table, directory):
    def compute_gradients(context):
        trainer, fold = context.trainer, context.run.get_fold("0")
        module, batches, *_ = trainer.build_components(fold, context.splits_by_fold["0"], trainer.list_stages(fold)[0])
        module.network.eval()  # a CPU has no synchronised batch norm
        return compute_step_gradients(module, batches[0], directory)

    small = {"batch_size": 5, "size": 32}
    for model, settings in {
        "ag-sononet": {"width": 4, "aggregation": "fine-tune"},  # whose joint layer has no gradient at first
        "tienet": {"backbone": "test_resnet", "weights": "none", "mode": "image+generated"},
    }.items():
        with init_process_group():
            context, planned = plan_model(table, directory / model, model, 50, small | settings)
            content = {"model": model} | context.trainer.serialise_model(planned, context.dataset.metadata)
            ranks.broadcast_from_rank_zero(partial(context.run.create, content))
            context.trainer.open_run(context.run, context.dataset)
            assert_equal_to_single_process(partial(compute_gradients, context))
    return "equal"


def test_2d_gradients_equal_those_of_the_global_batch(tmp_path):
    write_pairs(tmp_path / "pairs", 60, size=32)
    assert run_on_two_ranks(_check_classifier_gradients, tmp_path / "pairs", tmp_path) == ["equal"] * 2


def _train_with_nnunet_ddp(dataset, directory):
    os.environ.update(nnUNet_preprocessed=str(directory), nnUNet_results=str(directory), nnUNet_compile="false")
    with init_process_group():
        model, host = build_unet_model(dataset, directory, False)[1], sys.modules[gated.nnUNetTrainer.__module__]
        plans = model.plans | {"continue_training": False}
        trainer = gated.nnUNetTrainerAttentionGated(plans, "3d_fullres", 0, model.dataset)
        # nnU-Net requires a GPU only in these attributes and calls.
        trainer.device, trainer.grad_scaler = CPU, None
        with patch.multiple(host, DDP=lambda network, device_ids, DDP=host.DDP: DDP(network), infer_dataset_class=str):
            trainer.initialize()
        before = trainer.network.module.gates["1"].psi.weight.clone()
        for _ in range(3):  # a weight without a gradient would fail the second
            trainer.train_step(dict(zip(("data", "target"), build_unet_batch())))
        trainer.save_checkpoint(str(directory / "checkpoint.pth"))
        ranks.barrier()
        trainer.load_checkpoint(str(directory / "checkpoint.pth"))
        gate = trainer.network.module.gates["1"].psi.weight
    assert not gate.equal(before)
    return gate.flatten().tolist()


def test_the_gated_trainer_runs_under_nnunet_ddp(dataset, tmp_path):
    first, second = run_on_two_ranks(_train_with_nnunet_ddp, dataset, tmp_path)
    assert first == second
    saved = torch.load(tmp_path / "checkpoint.pth", weights_only=False)
    assert saved["trainer_name"] == "nnUNetTrainer"
    assert saved["network_weights"]["gates.1.psi.weight"].flatten().tolist() == first


def _train_with_fault(dataset, out, fault=None, **options):
    """Inject `fault` on rank 1 when it loads its fourth batch."""
    load_batch = BatchDataset.__getitem__
    loop.CHECKPOINT_INTERVAL_SECONDS = 0 if fault == "kill" else TIMEOUT_SECONDS
    if fault == "kill":
        launching.PUBLISH_TIMEOUT_SECONDS = 1

    def load_faulty_batch(self, step):
        if step == 3 and ranks.state.rank == 1 and fault == "file":
            raise nnattn.InputError("scan.b2nd", "is damaged", "delete it")
        if step == 3 and ranks.state.rank == 1 and fault:
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "interrupt": signal.SIGINT}[fault])
        return load_batch(self, step)

    BatchDataset.__getitem__ = load_faulty_batch
    return nnattn.train(dataset, out=out, **TRAIN_OPTIONS | options)


def test_a_killed_rank_stops_the_other_and_torchrun_resumes_exactly(tmp_path):
    dataset, run = write_blobs(tmp_path / "data", cases=11), tmp_path / "run"
    first, second = run_on_two_ranks(_train_with_fault, dataset, tmp_path / "uninterrupted")
    assert first == second
    assert first["cases"] == 3

    survivor, killed = run_on_two_ranks(_train_with_fault, dataset, run, "kill")
    assert killed == -signal.SIGKILL
    assert "Another rank of this job: died" in str(survivor)
    assert torch.load(run / "fold_0/checkpoint.pt")["steps_done"] == 3

    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={find_free_network_port()}")
    options = ["--folds=0", "--steps=6", "--device=cpu", *(f"--set={key}={value}" for key, value in TINY.items())]
    command = [sys.executable, *torchrun, "-m", "nnattn", "train", dataset, "--out", run, *options]
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stderr.count("Report:") == 1
    for name in ("fold_0/weights.safetensors", "metrics.json"):
        assert (run / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()


def test_sigint_on_one_rank_stops_all_after_the_same_step_and_one_process_resumes(dataset, tmp_path):
    outcomes = run_on_two_ranks(_train_with_fault, dataset, tmp_path / "run", "interrupt")
    assert all(isinstance(outcome, KeyboardInterrupt) for outcome in outcomes)
    assert torch.load(tmp_path / "run/fold_0/checkpoint.pt")["steps_done"] == 4
    assert nnattn.train(dataset, out=tmp_path / "run", **TRAIN_OPTIONS)["cases"] == 1


def _predict_different_scans(dataset, out):
    scan = dataset / f"imagesTr/case_0{os.environ['SLURM_PROCID']}.nii.gz"
    return nnattn.predict(TESTS_DIRECTORY / "stored_runs/format_1/nndetr", scan, out=out, device="cpu")


def _train_different_folds(dataset, out):
    return _train_with_fault(dataset, out, folds=os.environ["SLURM_PROCID"])


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (partial(_train_with_fault, fault="file"), "scan.b2nd: is damaged"),
        (partial(_train_with_fault, settings=TINY | {"batch_size": 1}), "is less than world_size=2"),  # in planning
        (_train_different_folds, "differ in their options"),
        (_predict_different_scans, "differ in their options"),
    ],
)
def test_an_error_in_one_process_ends_all_with_its_message(dataset, tmp_path, work, message):
    assert [message in str(outcome) for outcome in run_on_two_ranks(work, dataset, tmp_path / "run")] == [True, True]


def _raise_on_rank(failing_rank):
    with init_process_group():
        if ranks.state.rank == failing_rank:
            raise NotImplementedError("a bug")  # a RuntimeError, like a lost connection
        ranks.barrier()


@pytest.mark.parametrize("failing_rank", [0, 1])
def test_an_unexpected_exception_is_reraised_and_reported_to_the_other_rank(failing_rank):
    outcomes = run_on_two_ranks(_raise_on_rank, failing_rank)
    assert isinstance(outcomes[failing_rank], NotImplementedError)
    assert f"Rank {failing_rank}: raised NotImplementedError: a bug" in str(outcomes[1 - failing_rank])


def _train_and_compare_process_state(directory):
    def take_snapshot():
        return dict(os.environ), list(map(signal.getsignal, signal.valid_signals())), torch.get_num_threads()

    os.environ.pop("OMP_NUM_THREADS", None)  # `Fabric.launch` would set it
    expected = take_snapshot()
    with init_process_group():
        weights = train_weights(directory / "checkpoint", RandomBatches(seed=ranks.state.rank))
    return take_snapshot() == expected, weights[:32].tolist()


def test_fabric_changes_no_process_state_on_two_ranks(tmp_path):
    first, second = run_on_two_ranks(_train_and_compare_process_state, tmp_path)
    assert first == second and first[0]


def _train_fold_independently(dataset, out):
    del os.environ["SLURM_STEP_NUM_TASKS"]
    return nnattn.train(dataset, out=out, model="unet", folds=os.environ["SLURM_PROCID"], steps=3, settings=UNET)[
        "cases"
    ]


def test_two_independent_processes_train_two_folds_of_one_run(dataset, tmp_path):
    assert max(run_on_two_ranks(_train_fold_independently, dataset, tmp_path / "run")) == 2
    assert list(json.loads((tmp_path / "run/metrics.json").read_text())["by_fold"]) == ["0", "1"]


@pytest.mark.parametrize("model", ["attention-unet", "egdcl"])
def test_a_timed_run_is_planned_once_and_scores_every_held_out_case(tmp_path, model):
    data, settings = tmp_path / "data", UNET
    if model == "egdcl":
        write_pairs(data, 30, size=32)
        rows = "".join(f"{path.relative_to(data)},{n % 2}\n" for n, path in enumerate(sorted(data.glob("**/*.png"))))
        (data / "labels.csv").write_text(f"image,label\n{rows}")
        settings = {"backbone": "test_resnet", "weights": "none", "size": 32, "batch_size": 5}
    else:
        write_blobs(data, cases=6)
    first, second = run_on_two_ranks(
        _train_with_fault, data, tmp_path / "run", model=model, steps=None, time=0.5, settings=settings
    )
    assert first == second == json.loads((tmp_path / "run/metrics.json").read_text())
    assert first["cases"] == len(Run(tmp_path / "run").read_splits()[0]["val"]) > 1


def test_only_a_step_with_several_tasks_joins_processes():
    allocation = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
    step = allocation | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "gpu[03-04]"}
    assert detect_launch(step) == Launch(5, 8, 1, "gpu03", 15007)
    torchrun = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "MASTER_ADDR": "head", "MASTER_PORT": "9"}
    assert detect_launch(step | torchrun) == Launch(2, 4, 0, "head", 9)
    for single in (allocation, step | {"SLURM_STEP_NUM_TASKS": "1"}, step | {"SLURM_PTY_PORT": "1"}, {}):
        assert detect_launch(single) is None
