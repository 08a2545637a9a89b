"""MBR decoding in fairseq's commands. Importing it adds the flags and registers the task."""

from fairseq_wumbr.plugin.generation import command_line, task  # noqa: F401

command_line.install()
