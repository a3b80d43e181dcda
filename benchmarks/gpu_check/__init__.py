"""`make gpu-check`: every check and figure that needs a GPU, in stages that add to one report."""
