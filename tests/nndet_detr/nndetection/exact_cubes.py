"""Runs in nnDetection's interpreter: a perfect network must give perfect boxes after tiling and all mirrorings."""

import json

import numpy as np
import torch
from nndet.ptmodule import MODULE_REGISTRY
from scipy import ndimage

import nndet_detr.nndetection  # noqa: F401
from nndet_detr.nndetection.wrapper import HostedNetwork


class Oracle(torch.nn.Module):
    def detect(self, patches):
        objects = [ndimage.find_objects(ndimage.label(patch[0].numpy())[0]) for patch in patches]
        objects = [
            [[s.start for s in f] + [s.stop for s in f] for f in patch] or [[0, 0, 0, 1, 1, 1]] for patch in objects
        ]
        scores = [torch.full((len(boxes), 1), 0.9 if patch.any() else 1e-4) for boxes, patch in zip(objects, patches)]
        return scores, [torch.tensor(boxes, dtype=torch.float32) for boxes in objects]


model = HostedNetwork.__new__(HostedNetwork)
torch.nn.Module.__init__(model)
model.network = Oracle()
scan = np.zeros((1, 16, 24, 40), np.float32)
scan[0, 3:5, 5:7, 4:6] = scan[0, 9:11, 15:17, 34:36] = 1
cases = {"instance_props_per_patient": {"case": {"boxes": [0, 0]}}}
plan = {"patch_size": [16, 24, 28], "batch_size": 2, "network_dim": 3, "dataset_properties": cases}
plan["architecture"] = {"instances_img": {"perc95": 2}}  # read by version 2.0
properties = dict.fromkeys(["itk_origin", "itk_spacing", "itk_direction", "original_size_of_raw_data", "crop_bbox"])
properties.update(transpose_backward=[0, 1, 2], original_spacing=[1, 1, 1], spacing_after_resampling=[1, 1, 1])
predictor = MODULE_REGISTRY["NnattnNnDETR"].get_predictor(plan, [model])
result = predictor.predict_case({"data": scan}, properties)["boxes"]
boxes = result["pred_boxes"][result["pred_scores"] > 0.01].numpy().round(3)
print(json.dumps({"views": len(predictor.tta_transforms), "boxes": sorted(boxes.tolist())}))
