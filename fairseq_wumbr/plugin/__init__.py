"""The only code that imports fairseq."""
