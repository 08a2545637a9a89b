"""Readers and writers of pool files, fairseq logs, n-best lists and plain text."""
