"""What a checkpoint records of the dictionaries that it was trained with."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from fairseq_wumbr.posterior.learned import SLIM_KEY, is_own_state

DICTIONARIES_KEY = "wumbr_dictionaries"
# The embeddings of each side's symbols, which are all that a model knows of a dictionary.
TABLES = {"source": "encoder.embed_tokens.weight", "target": "decoder.embed_tokens.weight"}


def checksum(symbols: Sequence[str]) -> int:
    """Of the symbols in their order. The counts in a dictionary file do not matter to a model."""
    return zlib.crc32("\n".join(symbols).encode())


def make_record(symbols_by_side: Mapping[str, Sequence[str]]) -> dict[str, int]:
    record = {}
    for side, symbols in symbols_by_side.items():
        record[side], record[f"{side}_size"] = checksum(symbols), len(symbols)
    return record


def read_record(state: Mapping[str, Any]) -> dict[str, int]:
    """Empty for a checkpoint that IVON did not train.

    Earlier releases stored no sizes. The variances still have them, even if the weights were cut.
    """
    record = dict(state.get(DICTIONARIES_KEY, {}))
    if is_own_state(state.get("last_optimizer_state")):
        optimizer = state["last_optimizer_state"]
        variances, tied = optimizer["hess"], optimizer["tied"]
    elif slim := state.get(SLIM_KEY):
        variances, tied = slim["log_sigma"], slim["tied"]
    else:
        return record
    for side, table in TABLES.items():
        name = tied.get(table, table)
        if side in record and name in variances:
            record.setdefault(f"{side}_size", len(variances[name]))
    return record
