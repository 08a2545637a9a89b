"""fairseq's commands on the simulated GPU, for the tests and for the benchmark that counts."""

from decoding_rig import generate_words, run_generate
from training_rig import IVON, MODEL, train, write_corpus

SIX_LAYERS = MODEL.replace("-layers 1", "-layers 6")
# Hypotheses outgrow the first room for their keys and values, and end at various steps.
LENGTHS = "--min-len 14 --max-len-b 22"


def train_six_layers(folder):
    """On the CPU, with the corpus in `folder`."""
    flags = f"{IVON} --beta2 0.5 --max-update 8 --disable-validation"
    return train(write_corpus(folder), folder / "model", flags, SIX_LAYERS)


def generate_on(gpu, data, checkpoint, flags, pool):
    words = [word for word in generate_words(data, checkpoint, flags) if word != "--cpu"]
    with gpu:
        return run_generate(words, pool)


def launches(events):
    return sum(event.launches for event in events)


def waits(events):
    return sum(event.waits for event in events)
