import pytest

from nnattn import InputError
from nnattn_classify.building import build_classifier
from nnattn_classify.data.text import Vocabulary


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("unet", {}, "is not a 2D system"),
        ("egdcl", {"widht": 8}, "widht.*is not a choice"),
        ("egdcl", {"multi_label": True}, "one class for each image"),
        ("ag-sononet", {"aggregation": "sum"}, "aggregation.*cannot be 'sum'"),
        ("tienet", {"mode": "report"}, "needs a vocabulary"),
        ("sononet", {"vocabulary": Vocabulary()}, "does not use a vocabulary"),
    ],
)
def test_invalid_arguments_are_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        build_classifier(model, class_count=2, **options)
