"""The application's settings, and the files and flags in which users give them."""
