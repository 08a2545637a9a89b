"""What benchmarks/posterior.py trains: the model, each optimizer's trials, and the mixtures."""

from dataclasses import dataclass

from posterior_features import Budget

MODEL = """
    --arch transformer --encoder-layers {layers} --decoder-layers {layers}
    --encoder-embed-dim {width} --encoder-ffn-embed-dim {hidden} --encoder-attention-heads 4
    --decoder-attention-heads 4 --encoder-normalize-before --decoder-normalize-before
    --share-decoder-input-output-embed --criterion label_smoothed_cross_entropy
    --max-tokens {tokens} --lr-scheduler inverse_sqrt --warmup-updates {warmup}
"""
FLAGS = {
    "adam": "--optimizer adam --dropout {} --label-smoothing {} --lr {} --adam-betas (0.9,0.98)"
    " --weight-decay {} --clip-norm 1",
    "ivon": "--optimizer ivon --dropout {} --label-smoothing {} --lr {} --ess {} --beta1 {}"
    " --clip-radius 0.04 --weight-decay {}",
}
# The values for FLAGS. Each first trial is the recipe of docs/train.md with more dropout and with
# label smoothing. The others were chosen in the light of the earlier ones.
TRIALS = {
    "adam": [
        "0.3 0.1 0.005 0.1",
        "0.3 0.1 0.005 0.3",
        "0.3 0.3 0.01 0.1",
        "0.2 0.1 0.005 0.6",
        "0.3 0.2 0.004 0.45",
    ],
    "ivon": [
        "0.3 0.1 0.035 auto:200 0.8 1e-4",
        "0.3 0.1 0.035 auto 0.8 1e-4",
        "0.3 0.3 0.07 auto:200 0.9 1e-4",
        "0.2 0.1 0.035 auto:100 0.8 3e-4",
        "0.3 0.2 0.07 auto:800 0.9 2e-4",
    ],
}


@dataclass(frozen=True)
class Branching:
    """After a trunk of half a run, `count` branches share one run's training."""

    count: int
    chained: bool  # each starts from the one before it, which makes a cyclical rate


# The two longer branches carry on from two of the four, and so must come after them.
BRANCHINGS = {
    "4 branches": Branching(4, chained=False),
    "2 branches": Branching(2, chained=False),
    "4 cycles": Branching(4, chained=True),
}
SHORT_RUNS = "3 half runs"  # with no trunk in common


@dataclass(frozen=True)
class Size:
    """A training set, and when a run on it is scored and stopped."""

    pairs: int | None
    round_epochs: int
    max_epochs: int


@dataclass(frozen=True)
class Scale:
    model: str
    small: Size
    full: Size
    trials: int | None  # for each optimizer
    trial_epochs: int
    run_epochs: int  # of "one run", for the mixtures
    seeds: tuple[int, ...]
    sentences: int | None  # of each dev and test set
    news_sentences: int
    budget: Budget
    ivon_flags: str = ""

    def trial_flags(self, optimizer: str) -> list[str]:
        flags = FLAGS[optimizer] + (self.ivon_flags if optimizer == "ivon" else "")
        return [flags.format(*values.split()) for values in TRIALS[optimizer][: self.trials]]


REAL = Scale(
    model=MODEL.format(layers=2, width=128, hidden=256, tokens=1024, warmup=200),
    small=Size(pairs=5000, round_epochs=10, max_epochs=120),
    full=Size(pairs=None, round_epochs=5, max_epochs=60),
    trials=None,
    trial_epochs=40,
    run_epochs=40,
    seeds=(1, 2, 3),
    sentences=None,
    news_sentences=1000,
    budget=Budget(beam=10, references=40, members=4),
)
# To see that every stage runs. Its figures mean nothing.
TOY = Scale(
    model=MODEL.format(layers=1, width=16, hidden=16, tokens=256, warmup=4),
    small=Size(pairs=60, round_epochs=2, max_epochs=4),
    full=Size(pairs=90, round_epochs=2, max_epochs=2),
    trials=2,
    trial_epochs=2,
    run_epochs=4,
    seeds=(1, 2),
    sentences=24,
    news_sentences=24,
    budget=Budget(beam=3, references=4, members=2),
    ivon_flags=" --beta2 0.9",
)
