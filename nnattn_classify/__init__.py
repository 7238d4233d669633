"""The 2D attention systems: AG-Sononet, EGDCL and TieNet."""
