"""MBR decoding in fairseq's commands and hub. Importing it adds the flags and the task."""

from fairseq_wumbr.plugin.generation import command_line, task  # noqa: F401

command_line.install()
