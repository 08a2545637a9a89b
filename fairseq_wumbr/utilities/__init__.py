"""The utilities u(candidate, reference) of MBR, such as BLEU, chrF and COMET.

Start with `protocol.py`, which says what a utility must do, and `lexical.py` for an example.
`catalogue.py` gives each utility its name and declares its options. To add one, write its file and
give it an entry there.
"""
