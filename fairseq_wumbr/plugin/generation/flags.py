"""The decoding flags. fairseq reads these annotations itself, and knows only `Optional[X]`."""

# ruff: noqa: UP045, RUF009

from dataclasses import dataclass, field
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.tasks.translation import TranslationConfig
from omegaconf import II

from fairseq_wumbr.mbr.settings import DEFAULT_COMET_MODEL, ESTIMATORS, WEIGHTINGS

TASK = "translation_mbr"

Aggregation: Any = ChoiceEnum(["seq", "tok", "hier"])
Decoder: Any = ChoiceEnum(["auto", "stock"])
Estimator: Any = ChoiceEnum(list(ESTIMATORS))
Weighting: Any = ChoiceEnum(list(WEIGHTINGS))


def flag(default: object, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class MbrFlags(FairseqDataclass):
    mbr_aggregation: Optional[Aggregation] = flag(
        None,
        "decode with MBR. seq: each member searches on its own; tok: one search on the members'"
        " mean probability; hier: tok within each checkpoint, seq across them",
    )
    posterior_samples: Optional[int] = flag(
        None,
        "draws from each checkpoint; 0 takes its mean (default: 4 from a single IVON checkpoint,"
        " otherwise the means)",
    )
    posterior_temperature: Optional[float] = flag(
        None, "multiplies the variance that the checkpoint learned (default: 1)"
    )
    mbr_utility: str = flag(
        "bleu",
        "bleu, chrf, chrf++, comet, exact, a mix such as bleu:0.5,chrf:0.5, module:callable, or"
        " none to rank by model score (default: bleu)",
    )
    mbr_estimator: Estimator = flag("pooled", "compare across members, or only within each")
    mbr_weighting: Weighting = flag("uniform", "weigh references equally, or by probability")
    mbr_member_weights: Optional[str] = flag(None, "W1,W2,...: one weight for each checkpoint")
    mbr_tokenize: str = flag("13a", "sacreBLEU's tokenizer for the BLEU utility (default: 13a)")
    mbr_comet_model: str = flag(DEFAULT_COMET_MODEL, "hub name or checkpoint of the COMET utility")
    sampling_epsilon: Optional[float] = flag(
        None, "never sample a token whose probability is below this, unless it is the best"
    )
    mbr_reference_samples: Optional[int] = flag(
        None, "draw so many samples for each search as references; its hypotheses stay candidates"
    )
    mbr_nbest: Optional[int] = flag(None, "print so many distinct candidates (default: 1)")
    mbr_output: Optional[str] = flag(None, "write the pool file here; .gz is compressed")
    mbr_abstain: Optional[str] = flag(None, "apply this threshold from `wumbr abstain fit`")
    mbr_decoder: Decoder = flag("auto", "stock runs fairseq's own generator on the same members")
    mbr_memory: Optional[float] = flag(
        None, "the most GB for the members' weights and the search's buffers together"
    )


@dataclass
class MbrTranslationConfig(TranslationConfig, MbrFlags):
    # Copies of stock flags. Without a help text, fairseq adds no flag for them.
    mbr_path: Optional[str] = II("common_eval.path")
    mbr_post_process: Optional[str] = II("common_eval.post_process")
    mbr_checkpoint_suffix: str = II("checkpoint.checkpoint_suffix")
    mbr_seed: int = II("common.seed")
    mbr_max_tokens: Optional[int] = II("dataset.max_tokens")
    mbr_num_shards: int = II("dataset.num_shards")
    mbr_shard_id: int = II("dataset.shard_id")
