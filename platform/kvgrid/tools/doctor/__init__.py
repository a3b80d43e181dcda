"""`kvgrid doctor`: what on this machine would stop or slow a server, and how to fix it."""
