"""The `wumbr` command: one file for each subcommand, and a few modules that they share."""
