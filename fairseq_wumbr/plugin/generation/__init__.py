"""MBR decoding in fairseq's commands and hub interface."""
