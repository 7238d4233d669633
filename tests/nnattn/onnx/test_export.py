import builtins
import json
import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import SimpleITK as sitk
import torch
from safetensors.torch import save_file
from torch import nn
from typer.testing import CliRunner

import nnattn
from nnattn.cli import app
from nnattn.onnx import runtime
from nnattn.onnx.directory import Export
from nnattn.onnx.runtime import CPU, OnnxGraph, onnxruntime
from nnattn.tasks.detection.export import ExportableDetector
from nnattn.tasks.segmentation.export import ExportedUNet
from nnattn_core.data.objects import ObjectRule
from nnattn_core.files import compute_digest
from nnattn_core.io.checkpoints import read_tensors, write_tensors
from nnattn_core.ops.fast_paths import is_exporting
from nnattn_core.progress import map_in_threads
from nnattn_core.runs import Run
from nndet_detr.ops.deformable_attention import generate_check_inputs, sample_with_gather, sample_with_grid_sample
from nndet_detr.ops.value_maps import ValueMaps
from nndet_detr.pipeline.detector import Detector
from nndet_detr.planning.presets import get_preset_choices
from nnunet_ag.architectures import GATED_CLASS_NAMES, PAPER_CLASS_NAME, UNET_MODULE, update_architecture
from nnunet_ag.pipeline.model import ModelSpec
from nnunet_ag.pipeline.model_directory import ModelDirectory
from nnunet_ag.pipeline.postprocessing import NNUNET_FUNCTION, RemovalStep
from tests.helpers import TESTS_DIRECTORY, TINY, build_tiny_plan, write_blobs, write_json
from tests.nnattn.onnx.helpers import SingleOutput, list_unrewritten_layers

pytestmark = pytest.mark.usefixtures("reduced_capture_overhead")
STORED = TESTS_DIRECTORY / "stored_runs/format_1"
STORED_EXPORT = TESTS_DIRECTORY / "stored_exports/format_1/attention-unet"


def read_json(path):
    return json.loads(path.read_text())


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def perturb_weights(network):
    """Add noise to all parameters, since a zero-initialised layer would hide errors in its inputs."""
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return network


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return write_blobs(tmp_path_factory.mktemp("data"), cases=1) / "imagesTr/case_00.nii.gz"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """A function that returns the cached export of a stored run."""
    directory = tmp_path_factory.mktemp("exports")
    return lambda model: (
        directory / model if (directory / model).exists() else nnattn.export(STORED / model, out=directory / model)
    )


@pytest.mark.parametrize("model", ["nndetr", "dino", "conditional-detr", "detr"])
def test_an_exported_detector_matches_its_run(exports, scan, tmp_path, model):
    actual_detections, expected_detections = (
        read_json(nnattn.predict(source, scan, out=tmp_path / name, device="cpu")[0])["detections"]
        for name, source in (("onnx", exports(model)), ("torch", STORED / model))
    )
    assert len(expected_detections) > 1
    for actual, expected in zip(actual_detections[:2], expected_detections[:2], strict=True):
        assert actual["label"] == expected["label"] and actual["score"] == pytest.approx(expected["score"], abs=1e-3)
        assert actual["center_mm"] + actual["size_mm"] == pytest.approx(
            expected["center_mm"] + expected["size_mm"], abs=1e-2
        )
    graph = onnx.load(exports(model) / "fold_0.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert [axis.dim_value for axis in graph.graph.output[1].type.tensor_type.shape.dim][::2] == [0, 6]
    assert {node.domain for node in graph.graph.node} == {""}
    session = onnxruntime.InferenceSession(exports(model) / "fold_0.onnx", providers=[CPU])
    patch_shape = session.get_inputs()[0].shape[1:]
    inputs = {"patches": np.ones((1, *patch_shape), np.float32), "queries": np.array(1)}
    boxes = session.run(["boxes"], {entry.name: inputs[entry.name] for entry in session.get_inputs()})[0]
    assert len(boxes) == 1  # a size that torch.export does not capture


def test_an_export_gives_the_masks_of_its_run(dataset, scan, tmp_path, monkeypatch):
    # The capture time is proportional to the node count.
    run, settings = Run(tmp_path / "run"), TINY | {"decoder_layers": 1, "strides": [[1, 2, 2], [2, 2, 2]]}
    settings["mask_joining"] = "none"  # a random class map is one component, which would leave one mask
    nnattn.train(dataset, out=run.path, folds="all", steps=1, settings=settings, device="cpu")
    weights_path = run.get_fold("all").weights
    network = perturb_weights(Detector.from_run(run).load_network(weights_path))
    network.decoder[0].classify.bias.data += 7  # so that detections are accepted
    monkeypatch.setattr("nndet_detr.pipeline.network_runner.MAX_QUERIES", 24)  # confident queries double their count
    network.mask_head.classify.bias.data.zero_()  # so that masks are neither empty nor full
    save_file({name: weight.contiguous() for name, weight in network.state_dict().items()}, weights_path)

    for name, source in (("onnx", nnattn.export(run.path, out=tmp_path / "export")), ("torch", run.path)):
        nnattn.predict(source, scan, out=tmp_path / name, device="cpu", tta=False)
    actual, expected = (read_voxels(tmp_path / name / "masks" / scan.name) for name in ("onnx", "torch"))
    assert len(np.unique(expected)) > 3 and not expected.all()
    assert np.count_nonzero(actual != expected) < 0.005 * np.count_nonzero(expected)


def test_the_graph_accepts_any_batch_size_and_query_count(exports):
    detector = Detector.from_run(Export(exports("nndetr")))
    network = detector.load_network(STORED / "nndetr/fold_0/weights.safetensors").eval()
    session = onnxruntime.InferenceSession(exports("nndetr") / "fold_0.onnx", providers=[CPU])
    for batch, queries in ((5, 3), (1, 4096)):  # 4096 exceeds the number of feature map cells
        patches = torch.randn(batch, 1, *detector.plan.patch_size, generator=torch.Generator().manual_seed(0))
        scores, boxes = session.run(["scores", "boxes"], {"patches": patches.numpy(), "queries": np.array(queries)})
        expected = network.detect(patches, queries)
        assert boxes.shape == expected[1].shape
        assert scores.max(1) == pytest.approx(expected[0].detach().amax(1).numpy(), abs=1e-3)


@pytest.mark.parametrize("model", ["dino", "conditional-detr", "detr"])
def test_the_paper_preset_passes_graph_verification(model):
    # The capture time is proportional to the node count. The stored runs cover deeper backbones and decoders.
    choices = get_preset_choices("paper", model) | {"encoder_layers": 1, "decoder_layers": 1, "patch_size": [9, 20, 17]}
    choices |= {"strides": [[1, 2, 2], [2, 2, 2]], "kernels": [[3, 3, 3]] * 2, "channels": [16, 32]}
    choices |= {"strides": [[2, 4, 4], [2, 2, 2]]} if model == "dino" else {"first_level": 1}
    detector = Detector(build_tiny_plan(model, **choices), [None, None], ObjectRule({1: "a", 2: "b"}))
    torch.manual_seed(0)
    content = ExportableDetector(perturb_weights(detector.build_network()), detector).export_verified_graph(model)
    axes = onnx.load_from_string(content).graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param or axis.dim_value for axis in axes] == ["batch", 2, 9, 20, 17]


@pytest.mark.parametrize("widths", [(3,), (2, 4, 1)])
def test_gather_sampling_matches_grid_sample(widths):
    shapes = ((3, 5, 4), (1, 2, 3), (1, 1, 1))
    locations, weights, *tables = generate_check_inputs(shapes, widths, 2, 3, torch.linspace(-0.2, 1.2, 30).view(10, 3))
    actual, expected = (
        read(ValueMaps(tables), shapes, locations, weights) for read in (sample_with_gather, sample_with_grid_sample)
    )
    torch.testing.assert_close(actual, expected)


def assert_same_segmentation(source, export, scan, out, **options):
    (actual,), (expected,) = (
        nnattn.predict(path, scan, out=out / name, device="cpu", **options)
        for name, path in (("onnx", export), ("torch", source))
    )
    assert len(np.unique(read_voxels(expected))) > 1 and np.mean(read_voxels(actual) == read_voxels(expected)) > 0.9995
    maps = sorted(path.relative_to(out / "torch") for path in out.glob("torch/attention/*/*"))
    for name in maps:
        np.testing.assert_allclose(read_voxels(out / "onnx" / name), read_voxels(out / "torch" / name), atol=1e-3)
    return [path.name for path in maps]


def test_an_exported_unet_matches_its_run_in_labels_and_attention(exports, scan, tmp_path):
    maps = assert_same_segmentation(
        STORED / "attention-unet", exports("attention-unet"), scan, tmp_path, attention=True
    )
    assert maps == ["gate1.nii.gz"]
    expected, actual = (
        nnattn.load_model(path, probabilities=True, tta=False)(scan).probabilities
        for path in (STORED / "attention-unet", exports("attention-unet"))
    )
    assert list(actual) == [0, 1, 3] and all(np.allclose(actual[n], expected[n], atol=2e-3) for n in expected)


@pytest.mark.parametrize("model", ["attention-unet", "nndetr"])
def test_the_cpu_rewrite_matches_the_portable_graph_and_replaces_its_slow_operators(exports, model):
    content = (exports(model) / "fold_0.onnx").read_bytes()
    session, graph = onnxruntime.InferenceSession(content, providers=[CPU]), OnnxGraph(content, torch.device("cpu"))
    patches = torch.randn(3, *session.get_inputs()[0].shape[1:], generator=torch.Generator().manual_seed(0))
    inputs = {"patches": patches, "queries": torch.tensor(4)}
    expected_outputs = session.run(None, {name: inputs[name].numpy() for name in graph.inputs})
    for actual, expected in zip(graph(**inputs).values(), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert not list_unrewritten_layers(onnx.load_from_string(graph.content))


def read_stored_unet():
    """Return the stored U-Net's plans, dataset and configuration, with one convolution per stage for a fast capture."""
    model = ModelDirectory(STORED / "unet/nnunet_3d_fullres").read()
    configuration = model.plans["configurations"]["3d_fullres"]
    configuration["architecture"]["arch_kwargs"].update(n_conv_per_stage=[1, 1, 1], n_conv_per_stage_decoder=[1, 1])
    return model.plans, model.dataset, configuration


def write_model(directory, plans, dataset, configuration, folds=("0",)):
    model = ModelSpec(plans, dataset, configuration, (0,))
    torch.manual_seed(0)
    for fold in folds:
        ModelDirectory(directory).write(model, fold, perturb_weights(model.build_network()))
    return directory


OPTIONS_2D = {
    "conv_op": "torch.nn.Conv2d",
    "norm_op": "torch.nn.InstanceNorm2d",
    "kernel_sizes": [[3, 3]] * 3,
    "strides": [[1, 1], [2, 2], [2, 2]],
}


@pytest.mark.parametrize(
    ("name", "options", "maps"),
    [
        (
            GATED_CLASS_NAMES[f"{UNET_MODULE}.PlainConvUNet"],
            OPTIONS_2D | {"gates": 2, "gate_normalisation": "min-shifted"},
            2,
        ),
        (
            GATED_CLASS_NAMES[f"{UNET_MODULE}.ResidualEncoderUNet"],
            {"n_blocks_per_stage": [1, 2, 1], "gate_normalisation": "softmax"},
            1,
        ),
        (PAPER_CLASS_NAME, {"gates": 2}, 2),
    ],
    ids=["2d", "resenc", "paper"],
)
def test_each_kind_of_unet_is_exported(scan, tmp_path, name, options, maps):
    plans, dataset, configuration = read_stored_unet()
    configuration["architecture"] = update_architecture(configuration["architecture"], name, **options)
    if "n_blocks_per_stage" in options:
        del configuration["architecture"]["arch_kwargs"]["n_conv_per_stage"]
    if "conv_op" in options:
        configuration.update(patch_size=[32, 32], spacing=[1, 1])
    directory = write_model(tmp_path / "model", plans, dataset, "3d_fullres")
    export = nnattn.export(directory, out=tmp_path / "export")
    assert len(assert_same_segmentation(directory, export, scan, tmp_path, attention=True, tta=False)) == maps


def test_an_nnunet_cascade_is_exported_without_its_cases_and_paths(scan, tmp_path):
    plans, dataset, _ = read_stored_unet()
    del dataset["nnattn"]
    dataset["dataset"] = {"patient_17": {"images": ["/home/someone/patient_17.nii.gz"]}}
    plans["pretrain_info"] = {"checkpoint_path": "/home/someone/start.pth"}
    plans["configurations"] |= {
        "3d_lowres": {"inherits_from": "3d_fullres", "spacing": [2, 2, 2], "next_stage": "3d_cascade_fullres"},
        "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
    }
    for name in ("3d_lowres", "3d_cascade_fullres"):
        directory = write_model(tmp_path / f"nnUNetTrainer__nnUNetPlans__{name}", plans, dataset, name, ("0", "3"))
    steps = {"postprocessing_fns": [NNUNET_FUNCTION], "postprocessing_kwargs": [{"labels_or_regions": [1, 2]}]}
    write_json(directory / "crossval_results_folds_0_3/postprocessing.json", steps)
    export = nnattn.export(directory, out=tmp_path / "export")
    assert ExportedUNet(Export(export)).read_postprocessing() == [RemovalStep(labels=(1, 2))]
    assert_same_segmentation(directory, export, scan, tmp_path, tta=False)
    names = ["export.json", "fold_0.onnx", "fold_0_stage_0.onnx", "fold_3.onnx", "fold_3_stage_0.onnx"]
    assert [path.name for path in sorted(export.glob("[!.]*"))] == names
    content = b"".join(path.read_bytes() for path in export.rglob("*") if path.is_file())
    for private in ("patient_17", "someone", tmp_path, Path(torch.__file__).parent, Path(nnattn.__file__).parent):
        assert str(private).encode() not in content
    with pytest.raises(nnattn.InputError, match="has no attention gates"):
        nnattn.predict(export, scan, out=tmp_path / "out", attention=True)


@pytest.mark.parametrize("norm", [nn.InstanceNorm3d(2), nn.GroupNorm(2, 4)], ids=["instance", "group"])
def test_a_large_patch_of_background_is_normalised_accurately(norm):
    channels = getattr(norm, "num_channels", 2)
    content = SingleOutput(perturb_weights(norm), (channels, 64, 96, 96)).export_verified_graph("norm")
    patches = torch.full((1, channels, 64, 96, 96), 5.1)
    patches[:, :, 20:30, 20:60, 30:70] += torch.arange(1, channels + 1)[:, None, None, None]
    expected = norm.double()(patches.double()).float()
    (portable,) = onnxruntime.InferenceSession(content, providers=[CPU]).run(None, {"patches": patches.numpy()})
    for actual in (torch.from_numpy(portable), OnnxGraph(content, torch.device("cpu"))(patches=patches)["result"]):
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_folds_reuse_a_capture_even_if_the_first_has_equal_or_neutral_weights():
    exportable = SingleOutput(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)), (1, 4))
    exportable.network[2].load_state_dict(exportable.network[0].state_dict())
    exportable.export_verified_graph("fold 0")
    captured_graph = exportable.captured_graph
    perturb_weights(exportable)
    graph, patches = OnnxGraph(exportable.export_verified_graph("fold 1"), torch.device("cpu")), torch.randn(1, 1, 4)
    assert exportable.captured_graph is captured_graph
    torch.testing.assert_close(graph(patches=patches)["result"], exportable.network(patches))


def test_a_graph_that_differs_from_torch_is_refused():
    with pytest.raises(nnattn.InputError, match="its graph differs"):
        SingleOutput(lambda patches: patches + is_exporting(), (1, 4, 4)).export_verified_graph("another form")
    with pytest.raises(nnattn.InputError, match="cannot be exported"):
        SingleOutput(lambda patches: patches * len(patches), (1, 4, 4)).export_verified_graph("a constant batch")
    with pytest.raises(nnattn.InputError, match="cannot be exported"):
        SingleOutput(lambda patches: patches.lgamma(), (1, 4, 4)).export_verified_graph("no such operator")


def test_sessions_use_each_callers_thread_count(monkeypatch):
    monkeypatch.setattr(runtime, "get_cpu_count", lambda: 3)
    graph, before = (
        OnnxGraph((STORED_EXPORT / "fold_0.onnx").read_bytes(), torch.device("cpu")),
        torch.get_num_threads(),
    )
    torch.set_num_threads(4)
    try:
        for workers in (1, 2, 4):
            list(map_in_threads(lambda _: graph(patches=torch.ones(1, 1, 16, 16, 16)), range(4), workers))
    finally:
        torch.set_num_threads(before)
    used = {
        session.get_session_options().intra_op_num_threads for idle in graph.idle_sessions.values() for session in idle
    }
    assert used == {3, 2, 1} and len(graph.idle_sessions[1]) == 1


@pytest.mark.parametrize("value", [None, "0"])
def test_telemetry_is_disabled_while_onnxruntime_is_imported_and_the_environment_is_restored(monkeypatch, value):
    values_at_import, import_module = [], builtins.__import__

    def record_import(name, *arguments):
        if name == "onnxruntime":
            values_at_import.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
        return import_module(name, *arguments)

    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    if value:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", value)
    # onnxruntime is already initialised, so executing the module again cannot enable its telemetry.
    runpy.run_path(runtime.__file__, {"__builtins__": vars(builtins) | {"__import__": record_import}})
    assert values_at_import == ["1"] and os.environ.get("ORT_DISABLE_TELEMETRY") == value


def test_a_gpu_that_onnxruntime_lacks_is_refused_only_if_it_was_requested(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    gpus = [torch.device("cuda", index) for index in range(2)]
    assert runtime.select_supported_devices(gpus, is_explicit=False) == [torch.device("cpu")]
    with pytest.raises(nnattn.InputError, match="onnxruntime-gpu"):
        runtime.select_supported_devices(gpus, is_explicit=True)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda directory: os.truncate(directory / "fold_0.onnx", 1000), r"fold_0\.onnx: is damaged"),
        (lambda directory: (directory / "fold_0.onnx").unlink(), r"fold_0\.onnx: is missing"),
        (lambda directory: (directory / "export.json").unlink(), "an incomplete export"),
        (lambda directory: write_json(directory / "export.json", []), r"export\.json: is damaged"),
        (lambda directory: replace_text(directory / "export.json", "1.25", "2.5"), "was edited"),
        (
            lambda directory: replace_text(directory / "export.json", '"format_version": 1', '"format_version": 9'),
            "upgrade",
        ),
    ],
)
def test_a_damaged_export_is_reported(scan, tmp_path, damage, message):
    damage(directory := shutil.copytree(STORED_EXPORT, tmp_path / "export"))
    with pytest.raises(nnattn.InputError, match=message):
        nnattn.predict(directory, scan, out=tmp_path / "out")


def test_an_export_cannot_name_code_to_run(scan, tmp_path):
    path = shutil.copytree(STORED_EXPORT, tmp_path / "export") / "export.json"
    replace_text(path, "ZScoreNormalization", "SomethingElse")
    content = {key: value for key, value in read_json(path).items() if key != "checksum"}
    write_json(path, content | {"checksum": compute_digest(content)})
    with pytest.raises(nnattn.InputError, match="not on nnattn's allowlist"):
        nnattn.predict(path.parent, scan, out=tmp_path / "out")


def test_a_failed_export_leaves_nothing_and_can_be_repeated(tmp_path):
    run = write_model(tmp_path / "model", *read_stored_unet()[:2], "3d_fullres")
    checkpoint = read_tensors(run / "fold_0/checkpoint_final.pth")
    for weights in checkpoint["network_weights"].values():
        weights.fill_(np.nan)
    write_tensors(run / "fold_1/checkpoint_final.pth", checkpoint)
    command = ["export", str(run), "--out", str(tmp_path / "export")]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 2 and "not finite" in result.output and not list(tmp_path.glob("export/[!.]*"))
    shutil.rmtree(run / "fold_1")
    assert CliRunner().invoke(app, command).exit_code == 0
    assert "not an empty directory" in CliRunner().invoke(app, command).output


def test_what_cannot_be_exported_or_trained_is_refused(dataset, tmp_path):
    for model, message in (
        ("egdcl", "is damaged"),
        ("unet-components", "no weights"),
    ):
        write_json(tmp_path / model / "run.json", {"format_version": 1, "model": model})
        with pytest.raises(nnattn.InputError, match=message):
            nnattn.export(tmp_path / model, out=tmp_path / "out")
    with pytest.raises(nnattn.InputError, match="no weights"):
        nnattn.predict(tmp_path / "unet-components", dataset / "imagesTr", out=tmp_path / "out")
    with pytest.raises(nnattn.InputError, match="an export already"):
        nnattn.export(STORED_EXPORT, out=tmp_path / "out")
    with pytest.raises(nnattn.InputError, match="is not a run"):
        nnattn.train(dataset, model="unet", out=STORED_EXPORT, steps=1)
    with pytest.raises(nnattn.InputError, match="export"):
        nnattn.train(dataset, model="unet", out=tmp_path / "out", init=STORED_EXPORT, steps=1)
