"""`--mbr-print-confidence`: lines in the style of fairseq's own."""

from dataclasses import asdict

from fairseq_wumbr.core.decision import Decision


def confidence_lines(decision: Decision) -> list[str]:
    """`Q-7  best=61.20  mean=48.00`, and with word confidence `QW-7  A 0.97  dog 0.55`, by tabs."""
    scores = asdict(decision.confidence).items()
    fields = [f"{name}={value:.2f}" for name, value in scores if value is not None]
    lines = ["\t".join([f"Q-{decision.pool.id}", *fields])]
    if decision.words is not None:
        fields = [f"{word.text} {word.confidence:.2f}" for word in decision.words]
        lines.append("\t".join([f"QW-{decision.pool.id}", *fields]))
    return lines
