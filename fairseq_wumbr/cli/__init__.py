"""One file for each `wumbr` command."""
