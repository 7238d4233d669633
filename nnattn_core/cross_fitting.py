"""Groups of held-out cases, each of which is scored with a choice that was made on the others."""

from collections.abc import Sequence

import numpy as np

MAX_PATIENT_GROUPS = 20


def assign_cross_fitting_groups(folds: Sequence[str], patients: Sequence[str]) -> np.ndarray:
    """Return each case's group, from 0: its fold, or within a single fold a group of patients.

    The folds of a user's splits file may hold out the same patient, so a choice must exclude a group's patients.
    """
    if len(set(folds)) > 1:
        return np.unique(folds, return_inverse=True)[1]
    return np.unique(patients, return_inverse=True)[1] % MAX_PATIENT_GROUPS
