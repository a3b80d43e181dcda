"""What past releases stored and computed, in one folder for each. `write.py` makes a folder. Never edit one."""
