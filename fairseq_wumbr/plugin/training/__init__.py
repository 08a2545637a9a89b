"""IVON in `fairseq-train`. The optimizer itself is `posterior/ivon.py`.

Start with `optimizer.py`, which declares the flags, and `train_step.py`, which runs each batch at a
draw. `plugin/patches.py` lists where these files attach to fairseq.
"""
