"""What to keep, where to put it, and when to restore it. Nothing here does I/O, so `kvgrid plan` runs the same code."""
