import pytest

from fairseq_wumbr.evaluation.comparison import diversity
from fairseq_wumbr.evaluation.options import MetricOptions


@pytest.mark.parametrize(
    ("first", "second", "expected", "effective"),
    [
        (["yes", "thank you"], ["yes", "thank you"], 0, "yes"),
        (["", ""], ["", ""], 0, "yes"),
        (["yes", "no"], ["yes", "never"], 50, "yes"),
        (["yes"], [""], 100, "yes"),
        (["one two three four"], ["one two three four"], 0, "no"),
    ],
)
def test_short_lines(first, second, expected, effective):
    score, signature = diversity([first, second], MetricOptions())
    assert score == pytest.approx(expected, abs=1e-9)
    assert f"|eff:{effective}|" in signature
