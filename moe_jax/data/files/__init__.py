"""Reads data: the `listing` of files, their `splits` and `formats`, and their `records`."""
