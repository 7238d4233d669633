"""The 2D system that a run describes: its plan, its classes and each fold's network."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from nnattn_classify.data.classes import find_normal_class
from nnattn_classify.data.text import Vocabulary
from nnattn_classify.models import Classifier
from nnattn_classify.plans import PLANS, EgdclPlan, GatedPlan, Plan, SononetPlan, TieNetPlan
from nnattn_core.errors import InputError
from nnattn_core.files import read_json
from nnattn_core.io.checkpoints import load_weights
from nnattn_core.ops.layers import replace_with_fast_layers, to_channels_last
from nnattn_core.plans import describe_plugins
from nnattn_core.runs import Fold, Run

VOCABULARY_FILE = "vocabulary.json"


@dataclass(frozen=True)
class System:
    plan: Plan
    classes: list[str]
    multi_label: bool

    @cached_property
    def normal_index(self) -> int | None:
        return find_normal_class(self.classes, self.multi_label)

    def build_network(self, vocabulary: Vocabulary, load_pretrained: bool = False) -> Classifier:
        plan, class_count = self.plan, len(self.classes)
        network: Classifier
        # Imported lazily: timm takes a second to import, and Sononet does not need it.
        if isinstance(plan, EgdclPlan):
            from nnattn_classify.models.egdcl import Egdcl

            network = Egdcl(plan, class_count, load_pretrained)
        elif isinstance(plan, TieNetPlan):
            from nnattn_classify.models.tienet import TieNet

            network = TieNet(plan, class_count, len(vocabulary.words), load_pretrained)
        else:
            from nnattn_classify.models.sononet import GatedSononet, Sononet

            assert isinstance(plan, SononetPlan)
            if isinstance(plan, GatedPlan):
                network = GatedSononet(plan.channels, class_count, plan.width, plan.aggregation, self.multi_label)
            else:
                network = Sononet(plan.channels, class_count, plan.width, self.multi_label)
            network.stages.standardises_each_image = plan.intensity == "per-image"
        return to_channels_last(replace_with_fast_layers(network))

    def load_network(self, fold: Fold) -> tuple[Classifier, Vocabulary]:
        vocabulary = Vocabulary()
        if isinstance(self.plan, TieNetPlan) and self.plan.uses_reports:
            vocabulary = Vocabulary(read_json(fold.path / VOCABULARY_FILE), self.plan.tokenizer)
        return load_weights(self.build_network(vocabulary), fold.weights), vocabulary

    def select_labels(self, probabilities: np.ndarray) -> list[str]:
        """Return the findings with a probability of at least 0.5 if `multi_label`, else the most probable class."""
        indices = np.flatnonzero(probabilities >= 0.5).tolist() if self.multi_label else []
        indices = [index for index in indices if index != self.normal_index]
        return [self.classes[index] for index in indices or [int(probabilities.argmax())]]

    def to_json(self) -> dict[str, Any]:
        return {
            "plan": self.plan.to_json(),
            "classes": self.classes,
            "multi_label": self.multi_label,
        } | describe_plugins(self.plan)

    @staticmethod
    def from_run(run: Run) -> "System":
        stored = run.read()
        try:
            plan_type = PLANS[stored["model"]]
            values = asdict(plan_type.from_json(stored["model"], stored["plan"])) | {
                "plugins": stored.get("plugins", {})
            }
            plan = TypeAdapter(plan_type).validate_python(values)
            return System(plan, TypeAdapter(list[str]).validate_python(stored["classes"]), bool(stored["multi_label"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(run.path / "run.json", f"is damaged ({error})", "copy the run again, unedited") from error
