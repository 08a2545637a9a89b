"""`wumbr report`: an experiment's outputs become the paper's tables and figures.

experiment.py reads experiment.json, and results.py scores the outputs. tables.py and figures.py
arrange the scores as the blocks of blocks.py, which writing.py puts into the templates.
"""
