import numpy as np
import pytest
import surface_distance

from nnattn_core.metrics import nearest, surfaces


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("seed", range(4))
def test_distances_and_areas_equal_those_of_the_library(monkeypatch, seed, order):
    monkeypatch.setattr(surfaces, "MAX_TREE_DISTANCE_VOXELS", 1)
    monkeypatch.setattr(nearest, "MAX_LEAF_PAIRS", 4**seed)
    generator = np.random.default_rng(seed)
    spacing = generator.uniform(0.3, 3, 3)
    masks = [np.asarray(generator.random((9, 12, 7)) < density, order=order) for density in (0.02, 0.1 + 0.25 * seed)]
    actual, expected = (module.compute_surface_distances(*masks, spacing) for module in (surfaces, surface_distance))
    for key, values in expected.items():
        np.testing.assert_allclose(np.sort(actual[key]), np.sort(values), 1e-12)
    hausdorff = surfaces.compute_surface_scores(*masks, spacing, 1)["hausdorff_95_mm"]
    assert hausdorff == pytest.approx(surface_distance.compute_robust_hausdorff(expected, 95))
    for tolerance in spacing:  # many distances equal these exactly
        scores = [surface_distance.compute_surface_dice_at_tolerance(item, tolerance) for item in (actual, expected)]
        assert scores[0] == pytest.approx(scores[1], 1e-12)
