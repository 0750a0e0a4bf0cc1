"""The `trial` command: checks, times and tunes on a device where anything may go wrong."""
