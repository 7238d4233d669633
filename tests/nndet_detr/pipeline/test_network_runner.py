import numpy as np
import pytest
import torch

from nnattn_core.device import create_autocast
from nndet_detr.models.nndetr import NnDetr
from nndet_detr.pipeline.network_runner import NetworkRunner
from tests.helpers import OracleDetector, build_tiny_plan, draw_boxes


def test_a_dense_patch_does_not_change_the_queries_of_its_batch():
    plan, query_counts = build_tiny_plan(), []

    class RecordingDetector(OracleDetector):
        def detect(self, patches, queries):
            query_counts.append((len(patches), queries))
            return super().detect(patches, queries)

    boxes = [[2, y, x, 4, y + 2, x + 2] for y in range(0, 24, 4) for x in range(0, 32, 4)]
    images = [draw_boxes(plan.patch_size, boxes[:count], range(1, count + 1)) for count in (2, 48, 5)]
    patches = torch.from_numpy(np.stack(images)[:, None])
    scores = NetworkRunner(plan).run_network(RecordingDetector(), patches).scores
    assert (scores > 0.5).sum((1, 2)).tolist() == [2, 48, 5]
    assert query_counts == [(3, 12), (1, 24), (1, 48), (1, 192)]


@pytest.mark.parametrize("chunk_queries", [1, 2048])
def test_more_queries_reuse_the_feature_maps_and_equal_one_pass(monkeypatch, chunk_queries):
    monkeypatch.setattr("nndet_detr.pipeline.network_runner.CPU_CHUNK_QUERIES", chunk_queries)
    torch.manual_seed(0)
    plan, backbone_calls = build_tiny_plan(mask_channels=1, patch_size=[4, 8, 8]), []
    network, patches = NnDetr(plan, 1, 1).eval(), torch.randn(2, 1, *plan.patch_size)
    network.decoder[0].classify.bias.data += 20  # every query is confident, so all cells become queries
    network.backbone.register_forward_hook(lambda *_: backbone_calls.append(None))
    actual = NetworkRunner(plan).run_network(network, patches)
    assert len(backbone_calls) == 1
    with torch.no_grad(), create_autocast(patches.device):
        expected = network.detect(patches, 4096)
    torch.testing.assert_close(tuple(map(torch.as_tensor, actual)), expected)
