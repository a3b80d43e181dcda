"""`kvgrid up`: a whole cluster on this machine, in the foreground."""
