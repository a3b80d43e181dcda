"""The commands that talk to a running server: `kvgrid status` and `kvgrid cache`."""
