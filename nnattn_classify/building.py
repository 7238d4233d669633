"""Building a 2D network without a data set, for a user's own training loop."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from nnattn_classify.data.examples import Collection, Example
from nnattn_classify.data.partitioning import CollectionMetadata
from nnattn_classify.data.text import Vocabulary
from nnattn_classify.models import Classifier
from nnattn_classify.pipeline.system import System
from nnattn_classify.planning import make_plan
from nnattn_classify.plans import PLANS
from nnattn_core.errors import InputError
from nnattn_core.plans import Budget, Chooser

DEFAULT_MAX_WORDS = 100


def build_classifier(
    model: Literal["ag-sononet", "sononet", "egdcl", "tienet"],
    *,
    class_count: int,
    channel_count: Literal[1, 3] = 1,
    image_size: tuple[int, int] = (224, 224),
    multi_label: bool = False,
    vocabulary: Vocabulary | None = None,
    **choices: Any,
) -> Classifier:
    """Return the network that `nnattn.train` would plan for a GPU. `choices` are the model's `--set` keys.

    `image_size` (height, width) sets a backbone's stride; the network takes any size. With `multi_label`, a Sononet
    has a sigmoid for each class, as TieNet always has. With a `vocabulary`, TieNet learns from reports, and generates
    them. EGDCL and TieNet download their backbone's weights, unless `weights` is `"none"` or a file.
    """
    if model not in PLANS:
        raise InputError(f"The model {model}", "is not a 2D system", f"choose from {', '.join(PLANS)}")
    names = PLANS[model].get_choice_names()
    if invalid_names := sorted(choices.keys() - set(names)):
        raise InputError(invalid_names[0], f"is not a choice of {model}", f"choose from {', '.join(names)}")
    if multi_label and model == "egdcl":
        raise InputError("egdcl", "needs one class for each image", "omit multi_label, or build another model")
    defaults = {"size": image_size, "channels": channel_count, "max_words": DEFAULT_MAX_WORDS}
    # The planner reads only which inputs a case has; `defaults` replace all else that it takes from the data.
    case = Example("", Path(), report="report" if vocabulary else "")
    metadata = CollectionMetadata(Collection(Path(), "", [case]), list(map(str, range(class_count))), [])
    plan = make_plan(model, metadata, Budget(gpu=True), Chooser({}, defaults | choices))
    try:
        plan = TypeAdapter(type(plan)).validate_python(asdict(plan))
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(detail["loc"][0], f"cannot be {detail['input']!r}", detail["msg"]) from error
    if plan.uses_reports != (vocabulary is not None):
        cause = "needs a vocabulary" if plan.uses_reports else "does not use a vocabulary"
        raise InputError(model, cause, "give one exactly when TieNet's mode includes reports")
    return System(plan, metadata.classes, multi_label).build_network(vocabulary or Vocabulary(), load_pretrained=True)
