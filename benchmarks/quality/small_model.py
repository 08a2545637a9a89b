"""The flags of fairseq-train for what docs/measurements.md calls the small model."""

SMALL_MODEL = """
    --arch transformer --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 128
    --encoder-ffn-embed-dim 512 --encoder-attention-heads 4 --decoder-attention-heads 4
    --encoder-normalize-before --decoder-normalize-before --share-all-embeddings --dropout 0
    --max-tokens 2048 --lr-scheduler inverse_sqrt --warmup-updates 200 --max-epoch 6
    --num-workers 0 --log-format json --log-interval 50
"""
# The measured models were trained with IVON's defaults of release 0.1. They are spelled out, so
# that the benchmarks train the same models whatever the defaults are.
IVON = """
    --optimizer ivon --lr 0.15 --ess 1e7 --hess-init 1e-3 --beta1 0.9 --beta2 0.9995
    --weight-decay 1e-5 --clip-radius 0.01 --hessian-estimator plain
"""
