"""`kvgrid plan`: what a cache of each size would give a trace, with no model and no cluster."""
