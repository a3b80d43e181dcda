"""`kvgrid bench`: sends a workload to one server, or to several set-ups in turn, and reports on it."""
