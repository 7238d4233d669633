"""Adapting pretrained weights to a network with other input channels or classes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnattn_core.errors import format_truncated_list


class NameMapping(NamedTuple):
    """The channel names, or the class names, of the pretrained network (`old`) and of the new one."""

    old: Sequence[str]
    new: Sequence[str]

    @property
    def source_indices(self) -> list[int | None]:
        """For each new name, its index in `old`: by name, or else by position if the counts are equal."""
        old, new = ([name.casefold() for name in names] for names in self)
        indices_by_name = [old.index(name) if old.count(name) == new.count(name) == 1 else None for name in new]
        if len(old) != len(new):
            return indices_by_name
        return [
            position if index is None and position not in indices_by_name else index
            for position, index in enumerate(indices_by_name)
        ]

    @property
    def is_identity(self) -> bool:
        return self.source_indices == list(range(len(self.old)))

    @property
    def has_equal_names(self) -> bool:
        return [name.casefold() for name in self.old] == [name.casefold() for name in self.new]

    @property
    def has_equal_normalisation(self) -> bool:
        """For channels. Only CT is normalised by statistics that a data set's plan stores."""
        ct_flags = [(old.casefold() == "ct", new.casefold() == "ct") for old, new in zip(*self) if new != "unnamed"]
        return self.is_identity and all(old == new for old, new in ct_flags)

    def describe_mapping(self, unmatched_text: str) -> str:
        pairs = zip(self.new, self.source_indices)
        return format_truncated_list(
            [f"{name} {unmatched_text if index is None else f'from {self.old[index]}'}" for name, index in pairs], 8
        )


def _adapt_input_kernels(old: Tensor, channels: NameMapping) -> Tensor:
    """An unmatched channel gets zero kernels. If no channel matches, each gets the sum of the old kernels / count."""
    indices = channels.source_indices
    if all(index is None for index in indices):
        return torch.stack([old.sum(1) / len(indices)] * len(indices), 1)
    return torch.stack([torch.zeros_like(old[:, 0]) if index is None else old[:, index] for index in indices], 1)


def _adapt_class_rows(old: Tensor, initial: Tensor, classes: NameMapping) -> Tensor:
    """The class rows come first. The rows after them, for boxes or for the no-object class, are copied."""
    rows, extra_row_count = initial.clone(), len(initial) - len(classes.new)
    for row, index in enumerate(classes.source_indices):
        if index is not None:
            rows[row] = old[index]
    rows[len(classes.new) :] = old[len(old) - extra_row_count :]
    return rows


def adapt_weights(
    weights: Mapping[str, Tensor],
    network: nn.Module,
    extended_network: nn.Module,
    channels: NameMapping,
    classes: NameMapping,
) -> dict[str, Tensor]:
    """Return `weights` in the shapes of `network`. A weight with another shape in `extended_network` is per class."""
    state, extended_state = network.state_dict(keep_vars=True), extended_network.state_dict()
    input_kernel = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Conv3d)).weight
    embeddings = {layer.weight for layer in network.modules() if isinstance(layer, nn.Embedding)}
    adapted_weights = dict(weights)
    for name in state.keys() & weights.keys():
        old, initial = weights[name], state[name].detach()
        if state[name] is input_kernel:
            adapted_weights[name] = _adapt_input_kernels(old, channels)
        elif extended_state[name].shape != initial.shape and not classes.is_identity:
            has_class_rows = extended_state[name].shape[1:] == initial.shape[1:] == old.shape[1:]
            adapted_weights[name] = _adapt_class_rows(old, initial, classes) if has_class_rows else initial
        elif state[name] in embeddings:  # learned queries, whose count depends on the new data set
            adapted_weights[name] = torch.cat([old[: len(initial)], initial[len(old) :]])
    return adapted_weights


def describe_transfer(
    source: object, network: nn.Module, loaded_weights: Mapping[str, Tensor], *names: NameMapping
) -> str:
    """`names` are the channels and, if the heads were loaded, the classes."""
    sizes = {name: weight.numel() for name, weight in network.named_parameters()}
    loaded_count = sum(size for name, size in sizes.items() if name in loaded_weights)
    parts = [f"Starting from {source}: layers with {loaded_count:,} of the {sum(sizes.values()):,} weights"]
    if not names[0].has_equal_names:
        is_unmatched = all(index is None for index in names[0].source_indices)
        parts.append(f"channels: {names[0].describe_mapping('from all the old ones' if is_unmatched else 'from zero')}")
    parts += [f"classes: {classes.describe_mapping('anew')}" for classes in names[1:] if not classes.has_equal_names]
    return "; ".join(parts)
