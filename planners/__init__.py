"""Planners that connect the hosts to our rules. Installed as `nnattn_planners`."""
