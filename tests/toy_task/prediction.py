import torch

from nnattn.engine.prediction import TaskPredictor
from nnattn.engine.results import PredictionCase, Result, ResultWriter
from nnattn.onnx.capture import ExportableModule
from nnattn.onnx.directory import Export, get_graph_name
from nnattn.onnx.runtime import OnnxGraph
from nnattn_core.files import read_json, write_json
from nnattn_core.io.checkpoints import load_weights
from tests.toy_task import SAMPLES_FILE
from tests.toy_task.training import Regressor


class ExportableRegressor(ExportableModule):
    def compute_outputs(self, patches):
        return {"values": self.network(patches)}


def export_run(source, write_graph):
    model, folds = Regressor.from_run(source), source.list_trained_folds()
    module = ExportableRegressor(model.build_network(), [model.plan.feature_count])
    for fold in folds:
        load_weights(module.network, fold.weights)
        write_graph(get_graph_name(fold.name), module.export_verified_graph(fold.weights))
    return {"folds": [fold.name for fold in folds]}


class ValueWriter(ResultWriter):
    def prepare_output(self, output, cases):
        output.require_replaceable(f"{case.id}.value" for case in cases)

    def write_result(self, result, output, staging):
        write_json(staging / f"{result.case_id}.value", result.labels)
        return f"{result.case_id}.value"

    def finish_output(self, output, staging, receipts, failures):
        output.commit_files(staging)
        return [output.path / name for name in receipts]


class RegressionPredictor(TaskPredictor):
    batch_size = 4

    def __init__(self, source, options, device):
        super().__init__(source, options, device)
        is_export = isinstance(source, Export)
        self.fold_names = source.read()["folds"] if is_export else [fold.name for fold in source.list_trained_folds()]
        self.networks = list(map(self._load_graph if is_export else self._load_network, self.fold_names))
        self.writer = ValueWriter(source)

    def _load_graph(self, fold_name):
        graph = OnnxGraph(self.source.read_graph(get_graph_name(fold_name)), self.device)
        return lambda features: graph(patches=features)["values"]

    def _load_network(self, fold_name):
        return load_weights(Regressor.from_run(self.source).build_network(), self.source.get_fold(fold_name).weights)

    def find_cases(self, paths, problems):
        return [
            PredictionCase(case, [path], sample["features"])
            for path in paths
            for case, sample in read_json(path / SAMPLES_FILE).items()
        ]

    def create_case(self, arguments):
        return PredictionCase(arguments.case_id or "sample", [], arguments.image)

    def predict_batch(self, cases):
        features = torch.tensor([case.content for case in cases])
        values = torch.stack([network(features) for network in self.networks]).mean(0)
        return [Result(case=case, writer=self.writer, labels=value.item()) for case, value in zip(cases, values)]
