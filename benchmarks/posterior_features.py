"""Draws as features of a rule and of the confidence, for benchmarks/posterior.py.

The mean proposes and samples. Every arm then has the default rule's features and the mean's forced
score. "draws" adds the score under the draws' average and their spread, and "dropout" the same from
as many dropout masks. "more samples" spends that effort on further references instead.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from fairseq import checkpoint_utils
from fairseq.data import Dictionary
from fairseq.data.data_utils import collate_tokens
from fairseq.modules import FairseqDropout
from posterior_runs import Corpus, Text, write_json
from rules_confidence import word_logprobs
from rules_scoring import METRICS, RESAMPLES, paired_gain
from rules_system import WUMBR, run
from sacrebleu import CHRF
from scipy.special import logsumexp
from scipy.stats import spearmanr
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fairseq_wumbr import load_posterior
from fairseq_wumbr.core.atomic import atomic_path
from fairseq_wumbr.core.scripts import split_words
from fairseq_wumbr.plugin.validation import check_draws

RULE = ("chrf", "logprob", "length", "repeats", "forced")
ARMS = {
    "mean": (),
    "more samples": (),
    "dropout": ("dropout_average", "dropout_spread"),
    "draws": ("draws_average", "draws_spread"),
}
CONTROLS = ("mean", "more samples", "dropout")
TEMPERATURES = (0.5, 1, 2, 4, 8)

# By name: a number for each token of one hypothesis, with its end token.
TokenFeatures = dict[str, np.ndarray]


@dataclass(frozen=True)
class Budget:
    beam: int
    references: int
    members: int


def fits(corpus: Corpus, checkpoint: Path, members: int) -> list[dict[str, float]]:
    """What `wumbr inspect --data` says of the mean, and of the draws with the lowest loss."""
    saved = checkpoint.with_suffix(".inspect.json")
    if not saved.exists():
        data = corpus.folder / "bin"
        check = check_draws(checkpoint, data, samples=members, temperatures=TEMPERATURES)
        write_json(saved, check.to_record())
    mean, *draws = json.loads(saved.read_text())["rows"]
    return [mean, min(draws, key=lambda fit: fit["loss"])]


class Scorer:
    """Forced scores by stock fairseq's model, so that draws and masks take the same path."""

    def __init__(self, corpus: Corpus, checkpoint: Path, members: int, temperature: float) -> None:
        overrides = {"data": str(corpus.folder / "bin")}

        def load() -> torch.nn.Module:
            models, _, task = checkpoint_utils.load_model_ensemble_and_task(
                [str(checkpoint)], overrides
            )
            self._source, self._target = task.source_dictionary, task.target_dictionary
            return models[0].eval()

        self._pieces = sentencepiece.SentencePieceProcessor(str(corpus.folder / "spm.model"))
        self._mean, masked = load(), load()
        for module in masked.modules():
            if isinstance(module, FairseqDropout):
                module.apply_during_inference = True
        # fairseq's fused encoder layer would skip the masks.
        for layer in masked.encoder.layers:
            layer.can_use_fastpath = False
        posterior = load_posterior(checkpoint)
        self._members = {"dropout": [masked] * members, "draws": [load() for _ in range(members)]}
        for index, model in enumerate(self._members["draws"]):
            model.load_state_dict(posterior.draw(1, index, temperature))

    def pieces(self, text: str) -> list[str]:
        return self._pieces.encode(text, out_type=str)

    def _encode(self, symbols: Dictionary, text: str) -> torch.Tensor:
        return symbols.encode_line(" ".join(self.pieces(text)), add_if_not_exist=False).long()

    @torch.no_grad()
    def score(self, source: str, texts: Sequence[str]) -> list[TokenFeatures]:
        tokens = self._encode(self._source, source)
        encoded = [self._encode(self._target, text) for text in texts]
        pad, eos = self._target.pad(), self._target.eos()
        targets = collate_tokens(encoded, pad)
        previous = collate_tokens(encoded, pad, eos, move_eos_to_beginning=True)

        def forced(model: torch.nn.Module) -> np.ndarray:
            memory = model.encoder(tokens[None])
            memory = model.encoder.reorder_encoder_out(memory, torch.zeros(len(texts)).long())
            logits = model.decoder(previous, encoder_out=memory)[0]
            return logits.log_softmax(-1).gather(2, targets[..., None])[..., 0].numpy()

        columns = {"forced": forced(self._mean)}
        for kind, models in self._members.items():
            scores = np.stack([forced(model) for model in models])  # [members, texts, tokens]
            columns[f"{kind}_average"] = logsumexp(scores, 0) - np.log(len(models))
            columns[f"{kind}_spread"] = scores.std(0)
        return [
            {name: column[row, : len(target)] for name, column in columns.items()}
            for row, target in enumerate(encoded)
        ]


class Model:
    """One checkpoint's pools, rules and decisions, which are kept beside it."""

    def __init__(
        self, corpus: Corpus, checkpoint: Path, texts: Mapping[str, Text], budget: Budget
    ) -> None:
        self._corpus, self._checkpoint, self._texts = corpus, checkpoint, texts
        self._budget, self._folder = budget, checkpoint.with_suffix(".features")
        self._folder.mkdir(exist_ok=True)
        _, draws = fits(corpus, checkpoint, budget.members)
        self._scorer = Scorer(corpus, checkpoint, budget.members, draws["temperature"])

    def _pool(self, domain: str, arm: str) -> Path:
        references = self._budget.references
        if arm == "more samples":
            references += self._budget.members * self._budget.beam
        path = self._folder / f"{domain}.{references}.jsonl"
        if path.exists():
            return path
        flags = f"--mbr-reference-samples {references} --sampling-epsilon 0.02"
        translator = self._corpus.translator([self._checkpoint], self._budget.beam, flags)
        pools = [each.pool for each in translator.translate(self._texts[domain].sources)]
        if arm == "more samples":  # the same beam, so the same features
            lists = [record["hypotheses"] for record in _records(self._pool(domain, "mean"))]
        else:
            torch.manual_seed(1)
            lists = [self._scored(pool.source, pool.hypotheses) for pool in pools]
        with atomic_path(path) as temporary, temporary.open("w") as file:
            for pool, hypotheses in zip(pools, lists, strict=True):
                record = {"id": pool.id, "source": pool.source, "hypotheses": hypotheses}
                record["references"] = [{"text": each.text} for each in pool.references]
                print(json.dumps(record | {"signature": translator.signature}), file=file)
        return path

    def _scored(self, source: str, hypotheses: Sequence) -> list[dict[str, object]]:
        scores = self._scorer.score(source, [each.text for each in hypotheses])
        return [
            {
                "text": each.text,
                "logprob": each.logprob,
                "score": each.score,
                "features": {name: float(values.sum()) for name, values in own.items()},
            }
            for each, own in zip(hypotheses, scores, strict=True)
        ]

    def decisions(self, domain: str, arm: str) -> list[dict]:
        """The pool's records under the arm's rule."""
        stem = arm.replace(" ", "-")
        rule, decided = self._folder / f"{stem}.json", self._folder / f"{domain}.{stem}.jsonl"
        if not rule.exists():
            reference = self._folder / "valid.en"
            reference.write_text("\n".join(self._texts["valid"].references) + "\n", "utf-8")
            flags = "--features", ",".join([*RULE, *ARMS[arm]]), "--reference", reference
            run(WUMBR, "tune", self._pool("valid", arm), *flags, "--output", rule)
        if not decided.exists():
            flags = "--rule", rule, "--word-confidence", "--output", decided
            run(WUMBR, "rerank", self._pool(domain, arm), *flags)
        return _records(decided)

    def detection(self, domains: Sequence[str]) -> dict[str, dict[str, dict[str, np.ndarray]]]:
        """By domain, arm and measure: rows of truth, prediction and the sentence's number.

        All arms judge the same outputs, those of "mean", by linear models fitted on `val`.
        """
        signals = {domain: self._signals(domain) for domain in ("valid", *domains)}
        found: dict = {
            domain: {arm: {} for arm in ("mean", "dropout", "draws")} for domain in domains
        }
        for arm in ("mean", "dropout", "draws"):
            names = ["confidence", "forced", *ARMS[arm]]
            for measure in ("spearman", "auroc"):
                fitted = make_pipeline(StandardScaler(), Ridge())
                rows = signals["valid"][measure]
                fitted.fit(_columns(rows, names), _columns(rows, ["truth"])[:, 0])
                for domain in domains:
                    rows = signals[domain][measure]
                    truth, sentence = _columns(rows, ["truth", "sentence"]).T
                    predicted = fitted.predict(_columns(rows, names))
                    found[domain][arm][measure] = np.stack([truth, predicted, sentence], 1)
        return found

    def _signals(self, domain: str) -> dict[str, list[dict[str, float]]]:
        """Of sentences, whose truth is their chrF, and of words: whether the reference has them."""
        saved = self._folder / f"{domain}.signals.json"
        if not saved.exists():
            write_json(saved, self._measure_signals(domain))
        return json.loads(saved.read_text())

    def _measure_signals(self, domain: str) -> dict[str, list[dict[str, float]]]:
        sentences, words, chrf = [], [], CHRF()
        torch.manual_seed(1)
        pairs = zip(self.decisions(domain, "mean"), self._texts[domain].references, strict=True)
        for number, (record, reference) in enumerate(pairs):
            (tokens,) = self._scorer.score(record["source"], [record["output"]])
            sentences.append(
                {name: float(values.mean()) for name, values in tokens.items()}
                | {"truth": chrf.sentence_score(record["output"], [reference]).score}
                | {"confidence": record["confidence"]["predicted"], "sentence": number}
            )
            pieces, known = self._scorer.pieces(record["output"]), set(split_words(reference))
            by_word = {name: list(word_logprobs(pieces, each)) for name, each in tokens.items()}
            # SentencePiece can rewrite a character, and with it the words.
            if len(by_word["forced"]) != len(record["words"]):
                continue
            for place, word in enumerate(record["words"]):
                words.append(
                    {name: float(values[place]) for name, values in by_word.items()}
                    | {"truth": word["text"] in known, "confidence": word["confidence"]}
                    | {"sentence": number}
                )
        return {"spearman": sentences, "auroc": words}


def compare(models: Sequence[Model], tests: Mapping[str, Text]) -> Iterator[dict[str, str]]:
    """Rows for comparisons.csv: "draws" against each other arm, as the mean of the models."""
    for domain, text in tests.items():
        outputs = {
            arm: [[record["output"] for record in model.decisions(domain, arm)] for model in models]
            for arm in ARMS
        }
        for arm in CONTROLS:
            for metric in METRICS:
                base, gain = paired_gain(metric, outputs["draws"], outputs[arm], text.references)
                yield _row(domain, arm, metric, f"{base:.2f}", gain)

    detected = [model.detection(list(tests)) for model in models]
    for domain, text in tests.items():
        size = len(text.sources)
        resamples = np.random.RandomState(1).multinomial(size, [1 / size] * size, RESAMPLES // 4)
        for measure in ("spearman", "auroc"):
            values = {}
            for arm in detected[0][domain]:
                tables = [each[domain][arm][measure] for each in detected]
                values[arm] = np.array(
                    [
                        np.mean([_measure(measure, table, counts) for table in tables])
                        for counts in [np.ones(size, dtype=int), *resamples]
                    ]
                )
            for arm in ("mean", "dropout"):
                gain, *resampled = values["draws"] - values[arm]
                low, high = np.percentile(resampled, [2.5, 97.5])
                interval = f"{gain:+.4f} [{low:+.4f}, {high:+.4f}]"
                yield _row(domain, arm, measure, f"{values[arm][0]:.4f}", interval)


def _measure(measure: str, table: np.ndarray, counts: np.ndarray) -> float:
    """With each sentence taken `counts` times."""
    truth, predicted, _ = np.repeat(table, counts[table[:, 2].astype(int)], axis=0).T
    if measure == "spearman":
        return spearmanr(truth, predicted)[0]
    return roc_auc_score(truth, predicted)


def _row(domain: str, against: str, metric: str, baseline: str, gain: str) -> dict[str, str]:
    names = {"domain": domain, "system": "draws", "against": against, "metric": metric}
    return names | {"baseline": baseline, "gain": gain}


def _records(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        return sorted(map(json.loads, lines), key=lambda record: record["id"])


def _columns(rows: Sequence[Mapping[str, float]], names: Sequence[str]) -> np.ndarray:
    return np.array([[row[name] for name in names] for row in rows], dtype=float)
