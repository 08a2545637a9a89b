"""IVON training and uncertainty-aware MBR decoding for stock fairseq."""
