"""Which outputs of a network each training case leaves out of its loss."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np


def build_unknown_masks[Key](
    unknown_by_case: Mapping[Key, Collection[int]], class_indices: Sequence[int], output_count: int
) -> dict[Key, np.ndarray]:
    """Return the boolean mask (output_count,) of each case to sample, or nothing if the loss needs no mask.

    `unknown_by_case` and `class_indices`, which omits the background, are indices of outputs. A case in which every
    class is unknown is omitted, since it has no loss.
    """
    # An output that no case trains would predict noise. Its class is trained as absent instead.
    never_drawn = set(class_indices).intersection(*unknown_by_case.values())
    drawn = set(class_indices) - never_drawn
    masked_by_case = {case: drawn.intersection(unknown) for case, unknown in unknown_by_case.items()}
    if not any(masked_by_case.values()):
        return {}
    return {
        case: np.isin(range(output_count), list(masked)) for case, masked in masked_by_case.items() if masked != drawn
    }
