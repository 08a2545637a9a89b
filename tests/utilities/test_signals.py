"""A signal stops a kernel that would run for minutes, and large pools are still computed right."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jiwer
import numpy as np
import pytest

from fairseq_wumbr.utilities.edit_rates import Cer, Ter
from fairseq_wumbr.utilities.lexical import Chrf
from fairseq_wumbr.utilities.protocol import Comparison


def texts(count, words):
    rng = random.Random(0)
    return [" ".join(rng.choices("abcdefghij", k=words)) for _ in range(count)]


@pytest.fixture
def interrupt():
    """Ctrl-C's handler after some time of work. pytest-timeout has the timer of the wall clock."""
    earlier = signal.signal(signal.SIGPROF, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, earlier)


@pytest.mark.parametrize(
    ("utility", "count", "words", "pools"),
    [
        (Ter(threads=1), 300, 100, 1),
        (Ter(threads=2), 12, 9000, 1),
        (Cer(threads=1), 100, 9000, 1),
        (Chrf(threads=2), 100, 9000, 400),
    ],
    ids=["ter", "ter of long texts", "cer", "chrf"],
)
def test_a_signal_stops_the_kernel(utility, count, words, pools, interrupt):
    pool = texts(count, words)
    # The thread that gets the first pool is soon idle, and must hear the signal all the same.
    batch = [Comparison(["a"], ["b"]), *[Comparison(pool, pool)] * pools]
    start = time.process_time()  # which a busy machine does not change
    with pytest.raises(KeyboardInterrupt):
        interrupt(0.4)
        utility.matrices(batch)
    assert time.process_time() - start < 5
    assert utility.matrices([Comparison(["a b"], ["a b"])])[0] == pytest.approx(100)


def test_a_kernel_runs_outside_the_main_thread_too():
    batch = [Comparison(texts(9, 9), texts(5, 9))]
    with ThreadPoolExecutor(1) as thread:
        (matrix,) = thread.submit(Ter(threads=2).matrices, batch).result()
    np.testing.assert_array_equal(matrix, Ter(threads=1).matrices(batch)[0])


def test_the_tiles_of_a_large_pool_fit_together():
    many, few = texts(3000, 20), texts(2, 20)
    for candidates, references in ((many, few), (few, many)):
        (matrix,) = Cer().matrices([Comparison(candidates, references)])
        for row, column in ((0, 1), (-1, 0), (1, -1), (-1, -2)):
            expected = 100 - 100 * jiwer.cer(references[column], candidates[row])
            assert matrix[row, column] == pytest.approx(expected)
