"""Turns a published model's generation settings into the `Settings` of its folder.

A setting is either kept or refused by name.
"""

from collections.abc import Collection
from typing import Annotated, Any

import msgspec

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.published.architecture import SPECIAL_IDS, Architecture
from fairseq_wumbr.published.imported_model import Count, Generation, Settings
from fairseq_wumbr.published.repository import Repository
from fairseq_wumbr.published.vocabulary import Vocabulary

FILE = "generation_config.json"
PAD, EOS = SPECIAL_IDS["pad_token_id"], SPECIAL_IDS["eos_token_id"]
# transformers' own default, which older releases wrote into every file. It is not the model's.
LIBRARY_MAX_LENGTH = 20

# Settings that our search cannot honour, each with the values at which it changes nothing.
UNSUPPORTED: dict[str, list[Any]] = {
    "do_sample": [False],
    "repetition_penalty": [1],
    "encoder_repetition_penalty": [1],
    "encoder_no_repeat_ngram_size": [0],
    "num_beam_groups": [1],
    "diversity_penalty": [0],
    "penalty_alpha": [0],
    "guidance_scale": [1],
    "renormalize_logits": [False],
    "token_healing": [False],
    "bad_words_ids": [[], [[PAD]]],  # fairseq never writes padding
    "suppress_tokens": [[], [PAD]],
    "begin_suppress_tokens": [[]],
    "force_words_ids": [[]],
    "forced_decoder_ids": [[]],
    "constraints": [[]],
    "sequence_bias": [[], {}],
    "stop_strings": [[]],
    "exponential_decay_length_penalty": [],
    "watermarking_config": [],
    "dola_layers": [],
    "max_time": [],
    "eos_token_id": [EOS, [EOS]],
    "forced_eos_token_id": [EOS, [EOS]],
}


class _Published(msgspec.Struct, frozen=True):
    """The settings that we keep. transformers' lengths count the decoder's start token."""

    num_beams: Annotated[int, msgspec.Meta(ge=1)] = 1
    length_penalty: Annotated[float, msgspec.Meta(ge=-100, le=100)] = 1.0
    no_repeat_ngram_size: Count = 0
    min_length: Count = 0
    min_new_tokens: Count | None = None
    max_length: Annotated[int, msgspec.Meta(ge=3)] = LIBRARY_MAX_LENGTH
    max_new_tokens: Annotated[int, msgspec.Meta(ge=2)] | None = None
    decoder_start_token_id: Count | None = None
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: Any = None


def read_settings(
    repository: Repository,
    config: dict[str, Any],
    architecture: Architecture,
    vocabulary: Vocabulary,
    dropped: Collection[str],
) -> Settings:
    """`dropped` names the settings that the user has agreed to lose."""
    file, values = _settings_in_force(repository, config, architecture)
    for name in dropped:
        if name not in UNSUPPORTED and name not in _Published.__struct_fields__:
            raise WumbrError(f"--drop-setting {name} is no generation setting; check its spelling")
    values = {
        name: each for name, each in values.items() if each is not None and name not in dropped
    }

    def refusal(name: str) -> WumbrError:
        return WumbrError(
            f"{file} of {repository.name} sets {name} to {str(values[name])[:60]}, which our "
            f"search cannot honour; to import the model without it, add --drop-setting {name}"
        )

    for name, harmless in UNSUPPORTED.items():
        if name in values and values[name] not in harmless:
            raise refusal(name)
    try:
        published = msgspec.convert(values, _Published)
    except msgspec.ValidationError as error:
        raise repository.damaged(file, error) from None

    # Either of two settings can name the target language, depending on where its tag goes.
    symbols = dict(enumerate(vocabulary.target))
    codes = {tag: code for code, tag in vocabulary.language_tags.items()}
    source_lang, target_lang = vocabulary.languages or (None, None)
    starts_with_tag, forced_first = vocabulary.layout == "tag_as_start", None
    if published.decoder_start_token_id not in (None, EOS):
        target_lang = codes.get(symbols.get(values["decoder_start_token_id"], ""))
        if target_lang is None or not starts_with_tag:
            raise refusal("decoder_start_token_id")
    if published.forced_bos_token_id is not None:
        forced = symbols.get(published.forced_bos_token_id)
        if forced in codes and not starts_with_tag:
            target_lang = codes[forced]
        elif forced and not codes and published.forced_bos_token_id not in (PAD, EOS):
            forced_first = forced
        else:
            raise refusal("forced_bos_token_id")

    return Settings(
        name=repository.name,
        tokenizer=vocabulary.tokenizer,
        lower_case=vocabulary.lower_case,
        layout=vocabulary.layout,
        source_lang=source_lang,
        target_lang=target_lang,
        forced_first=forced_first,
        max_positions=architecture.max_position_embeddings,
        generation=_as_flags(published),
        language_tags=vocabulary.language_tags,
        special_symbols=sorted(vocabulary.special),
    )


def _settings_in_force(
    repository: Repository, config: dict[str, Any], architecture: Architecture
) -> tuple[str, dict[str, Any]]:
    """The file that transformers would take the settings from, and its contents.

    Older models keep them in config.json. That also overrules a file that was only derived from it.
    """
    if config.get("force_bos_token_to_be_generated") and not config.get("forced_bos_token_id"):
        config = config | {"forced_bos_token_id": SPECIAL_IDS["bos_token_id"]}
    if repository.find(FILE):
        values = repository.table(FILE)
        if not (values.get("_from_model_config") and _has_settings(config, architecture)):
            return FILE, values
    return "config.json", config


def _has_settings(config: dict[str, Any], architecture: Architecture) -> bool:
    """Whether `config` has a generation setting that is no default of transformers'."""
    neutral = {name: [value] for name, value in msgspec.structs.asdict(_Published()).items()}
    neutral |= UNSUPPORTED | {"forced_eos_token_id": []}
    del neutral["decoder_start_token_id"]  # this one belongs in both files
    return any(
        config.get(name) not in (None, architecture.family.defaults.get(name), *values)
        for name, values in neutral.items()
    )


def _as_flags(published: _Published) -> Generation:
    """fairseq's lengths count neither the start token nor the end token. Forced ones count."""
    shortest = published.min_new_tokens
    if shortest is None:
        shortest = published.min_length - 1
    longest = published.max_new_tokens
    if longest is None and published.max_length != LIBRARY_MAX_LENGTH:
        longest = published.max_length - 1
    # transformers gives the last place to the end token only if that is forced.
    if longest is not None and published.forced_eos_token_id is not None:
        longest -= 1
    return Generation(
        beam=published.num_beams if published.num_beams > 1 else None,
        lenpen=published.length_penalty if published.length_penalty != 1 else None,
        min_len=shortest if shortest > 1 else None,
        max_len_b=longest,
        no_repeat_ngram_size=published.no_repeat_ngram_size or None,
    )
