"""Attention gates, and U-Nets with them for nnU-Net v2."""

from nnattn_core.process_state import configure_allocator_in_host_command

configure_allocator_in_host_command()
