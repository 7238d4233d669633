"""A tile's detections and class maps from the passes so far."""

from collections.abc import Sequence

import numpy as np
import torch

from nnattn_core import boxes as box
from nnattn_core.boxes import Detections
from nnattn_core.disagreement import Moments
from nnattn_core.passes import Pass
from nndet_detr.pipeline.merging import compute_view_moments, merge_views
from nndet_detr.pipeline.network_runner import NetworkOutputs
from nndet_detr.pipeline.tile_screening import MIN_VIEW_SCORE, TileScreening, find_tips


class TileViews:
    """`patch` is the part of the image in the box `tile`. `label_shifts` (networks, 3) are added to the boxes."""

    def __init__(
        self, patch: torch.Tensor, tile: np.ndarray, label_shifts: np.ndarray, screening: TileScreening | None
    ) -> None:
        self.patch, self.size, self.offsets = patch, box.get_sizes(tile), tile[:3] + label_shifts
        self.screening = screening
        self.tip_lengths = screening.compute_tip_lengths(tile) if screening else np.zeros(6)
        self.views: dict[Pass, Detections] = {}
        self.top_scores: list[np.ndarray] = []
        self.class_maps: torch.Tensor | None = None

    def add_output(self, output: NetworkOutputs, ensemble_pass: Pass) -> None:
        """`output` is that of one patch. The view's `masks` hold the queries' shapes."""
        (scores, boxes, shapes, class_maps), flip = output, ensemble_pass.flip
        queries, classes = np.nonzero(scores >= MIN_VIEW_SCORE)
        unmirrored = box.mirror_boxes(boxes, [axis + 3 for axis in flip], self.patch.shape[1:])
        self.views[ensemble_pass] = Detections(
            unmirrored[queries] + np.tile(self.offsets[ensemble_pass.network_index], 2),
            classes,
            scores[queries, classes],
            None if shapes is None else np.flip(shapes[queries], flip),
        )
        if self.screening:
            is_tip = find_tips(unmirrored, self.size, self.tip_lengths)
            self.top_scores.append(scores[~is_tip].max(0, initial=0))
            if len(self.views) == 1:
                self.screening.add_first_scores(self.top_scores[0])
        if class_maps is not None:
            class_maps = class_maps.flip(flip)
            self.class_maps = class_maps if self.class_maps is None else self.class_maps + class_maps

    def is_settled(self) -> bool:
        return self.screening is not None and self.screening.is_settled(self.top_scores)

    def compute_moments(self, compared_passes: Sequence[Pass]) -> Moments:
        """Return the moments of those of `compared_passes` that the tile got."""
        views = [self.views[item] for item in compared_passes if item in self.views]
        return compute_view_moments(views) if len(views) > 1 else Moments(len(views), 0, 0)

    def merge_outputs(self) -> tuple[Detections, np.ndarray | None]:
        """Return the mean detections and class maps. The views are sorted, since ties depend on their order."""
        class_maps = None if self.class_maps is None else self.class_maps.cpu().numpy()
        if class_maps is not None and len(self.views) > 1:  # most tiles have one view
            class_maps = class_maps / len(self.views)
        return merge_views([self.views[key] for key in sorted(self.views)]), class_maps
