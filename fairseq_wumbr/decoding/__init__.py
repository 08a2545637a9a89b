"""The fast decoder: our own Transformer, beam search and sampling, on tensors alone.

`plugin/generation/generator.py` gives a batch to the `Scheduler`, which cuts it into chunks that
fit in memory and gives those to an `Engine`. Ours is `fast_engine.py`. It runs `beam.py`,
`sampling.py` or `forced_scoring.py` on the model in `transformer.py`, which is written over the
operations of `ops.py`. `token_averaging.py` has the paper's Eq. 8 and 9.

A *member* is one set of weights. A *group* of members runs one search on their mean probability.
A *row* is one distinct prefix of one sentence, which the model computes once for all the
hypotheses that share it. Tensors' shapes are given with these letters:

    G  groups                             B  sentences             D  the model's width
    M  members in all, ordered by group   S  source tokens         V  the vocabulary's size
    R  rows in each group                 T  target tokens         K  beams
    N  hypotheses of one search           A  unfinished samples
"""
