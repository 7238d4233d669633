"""nnU-Net's planners with gated networks, for `nnUNetv2_plan_and_preprocess -pl`."""

from collections.abc import Sequence
from typing import Any, ClassVar

from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.experiment_planning.experiment_planners.residual_unets import residual_encoder_unet_planners as residual

from nnunet_ag.architectures import build_meta_network, require_supported_nnunet
from nnunet_ag.networks import AttentionResEncUNet, AttentionUNet


class GatedPlannerMixin:
    """List before an nnU-Net planner, whose memory estimate then includes the gates."""

    network: ClassVar[type] = AttentionResEncUNet

    def __init__(self, *args: Any, **options: Any) -> None:
        require_supported_nnunet()
        if len(args) < 4:  # plans_name is the fourth parameter
            options.setdefault("plans_name", f"nnUNet{type(self).__name__.replace('Planner', '')}Plans")
        super().__init__(*args, **options)
        self.UNet_class = self.network

    @staticmethod
    def static_estimate_VRAM_usage(
        patch_size: Sequence[int],
        channel_count: int,
        class_count: int,
        name: str,
        options: dict[str, Any],
        imports: Sequence[str],
    ) -> int:
        """As nnU-Net's, but it allocates no weights and works with nnUNet_n_proc_DA=0."""
        architecture = {"network_class_name": name, "arch_kwargs": options, "_kw_requires_import": imports}
        return build_meta_network(architecture, channel_count, class_count).compute_conv_feature_map_size(patch_size)


class AttentionGatedPlanner(GatedPlannerMixin, ExperimentPlanner):
    network = AttentionUNet


class AttentionGatedPlannerResEncM(GatedPlannerMixin, residual.nnUNetPlannerResEncM):
    pass


class AttentionGatedPlannerResEncL(GatedPlannerMixin, residual.nnUNetPlannerResEncL):
    pass


class AttentionGatedPlannerResEncXL(GatedPlannerMixin, residual.nnUNetPlannerResEncXL):
    pass
