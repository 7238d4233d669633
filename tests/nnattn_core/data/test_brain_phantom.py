import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnattn_core.data.brain_phantom import generate_brain_scan, write_brain_phantom


def test_brain_phantom_is_seeded_and_has_small_lesions_among_equally_bright_tissue(tmp_path):
    (case_id,) = write_brain_phantom(tmp_path, 1, seed=3)
    image, labels = generate_brain_scan(np.random.default_rng([3, 0]))
    assert (sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / f"imagesTr/{case_id}_0000.nii.gz")) == image).all()
    assert (sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / f"labelsTr/{case_id}.nii.gz")) == labels).all()

    components, lesion_count = ndimage.label(labels, np.ones((3, 3, 3)))
    widths = np.array([max(axis.stop - axis.start for axis in region) for region in ndimage.find_objects(components)])
    assert 10 <= lesion_count <= 50 and np.mean((widths >= 2) & (widths <= 6)) > 0.6
    assert image[0, 0, 0] == 0 and image[labels > 0].min() > 0
    assert np.count_nonzero(image[labels == 0] > np.percentile(image[labels > 0], 25)) > labels.sum()
