"""fairseq's translation task for an imported model, with that model's tokenizer and tags.

It is not registered with fairseq. `translation_mbr` takes it in place of `translation` whenever the
data or the checkpoint has a `wumbr.json` beside it.
"""

from argparse import Namespace
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
from fairseq import utils
from fairseq.data import AppendTokenDataset, PrependTokenDataset
from fairseq.data.data_utils import infer_language_pair
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from torch import Tensor

from fairseq_wumbr.core.errors import WumbrError, spelled
from fairseq_wumbr.plugin.generation.flags import DEFAULT_TASK, is_interactive
from fairseq_wumbr.published.imported_model import (
    SETTINGS_FILE,
    SIDES,
    ImportedModel,
    find_imported_model,
    refuse_missing_settings,
)
from fairseq_wumbr.published.tokenizer import UNKNOWN, Tokenizer


def imported_model_of(args: Namespace) -> ImportedModel | None:
    """The imported model that the flags of MBR decoding name, if they name one."""
    if not _names_files(args):
        return None
    model = _named_model(args)
    if model is None:
        refuse_missing_settings(utils.split_paths(args.data)[0])
    elif args.mbr_task != DEFAULT_TASK:
        raise WumbrError(
            f"--task {args.mbr_task} lacks the tokenizer and tags of {model.settings.name}, which "
            f"{model.folder / SETTINGS_FILE} gives; drop --task"
        )
    return model


def refuse_search_without_tag(args: Namespace) -> None:
    """Stop a command without MBR if it would not tell a multilingual model what to write."""
    if args.task != DEFAULT_TASK or not _names_files(args):
        return
    model = _named_model(args)
    if model is None or not model.settings.language_tags:
        return
    # fairseq-generate can take the tag from the references, if the model writes it first.
    references_help = not is_interactive(args) and model.settings.layout != "tag_as_start"
    if references_help and (args.prefix_size or args.score_reference):
        return
    otherwise = ", or --prefix-size 1 to take it from the references" if references_help else ""
    raise WumbrError(
        f"fairseq's own search would not give {model.settings.name} the target language's tag; "
        f"add --mbr-aggregation seq{otherwise}"
    )


def _names_files(args: Namespace) -> bool:
    """fairseq parses twice, and knows the data folder only the second time."""
    return bool(getattr(args, "data", None) and args.path)


def _named_model(args: Namespace) -> ImportedModel | None:
    folders = [Path(each).parent for each in utils.split_paths(args.path)]
    return find_imported_model([*folders, utils.split_paths(args.data)[0]])


def use_model_defaults(args: Namespace, model: ImportedModel, given: Collection[str]) -> None:
    """Set fairseq's flags as the model wants them, except those that were `given`.

    The beam size is left to the decision rule, since here the beam is the list of candidates.
    """
    defaults = msgspec.to_builtins(model.settings.generation)
    defaults.pop("beam", None)
    defaults |= {f"max_{side}_positions": model.settings.max_positions for side in SIDES}
    # A limit that the user gives must not clash with the model's limit at the other end.
    if "max_len_b" in given and not args.max_len_a and "min_len" in defaults:
        defaults["min_len"] = min(defaults["min_len"], args.max_len_b)
    for name, value in defaults.items():
        if name not in given:
            setattr(args, name, value)


class ImportedTask(TranslationTask):
    """`languages` are the source's and the target's, in the model's own codes."""

    def __init__(self, cfg: Any, model: ImportedModel, languages: tuple[str, str]) -> None:
        cfg.source_lang, cfg.target_lang = self.languages = languages
        self.model = model
        super().__init__(cfg, *self._load_dictionaries(Path(utils.split_paths(cfg.data)[0])))
        self.tags = model.tags(*languages)
        self._before = self._ids(self.src_dict, self.tags.before_source)
        self._after = self._ids(self.src_dict, self.tags.after_source)
        self._forced = self._ids(self.tgt_dict, self.tags.forced)
        self._start = self.tags.start and self._ids(self.tgt_dict, [self.tags.start])[0]

    @classmethod
    def for_flags(cls, args: Namespace, model: ImportedModel) -> "ImportedTask":
        for name in ("bpe", "tokenizer", "post_process"):
            if getattr(args, name, None):
                flag = "--remove-bpe" if name == "post_process" else spelled(name)
                raise WumbrError(f"{model.settings.name} has its own tokenizer; drop {flag}")
        given = args.source_lang, args.target_lang
        data = utils.split_paths(args.data)[0]
        if None in given:
            # `wumbr preprocess` notes the languages, and fairseq-preprocess names its files so.
            prepared = find_imported_model([data])
            found = infer_language_pair(data)
            if prepared is not None:
                found = prepared.settings.source_lang, prepared.settings.target_lang
            given = given[0] or found[0], given[1] or found[1]
        return cls(TranslationConfig.from_namespace(args), model, model.languages(*given))

    def _load_dictionaries(self, data: Path) -> tuple[Any, Any]:
        """Binarised data must be read with its own dictionaries, which are then checked."""
        own = [data / f"dict.{language}.txt" for language in self.languages]
        source, target = (
            path if path.is_file() else self.model.dictionary_file(side)
            for path, side in zip(own, SIDES, strict=True)
        )
        first = self.load_dictionary(str(source))
        if source.read_bytes() == target.read_bytes():
            return first, first
        return first, self.load_dictionary(str(target))

    def _ids(self, dictionary: Any, symbols: Sequence[str]) -> list[int]:
        for symbol in symbols:
            if symbol not in dictionary:
                raise WumbrError(
                    f"the dictionaries in {self.cfg.data} lack the tag {symbol} of "
                    f"{self.model.settings.name}; prepare the data with `wumbr preprocess`"
                )
        return [dictionary.index(symbol) for symbol in symbols]

    # Text

    @cached_property
    def text_tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model, *self.languages)

    def build_bpe(self, args: Any) -> Tokenizer:
        return self.text_tokenizer

    def get_interactive_tokens_and_lengths(
        self, lines: list[str], encode_fn: Any
    ) -> tuple[list[Tensor], list[int]]:
        """We encode the lines ourselves: fairseq would split a piece at any kind of white space."""
        sources, end = [], self.src_dict.eos()
        for line in lines:
            text = map(self.src_dict.index, self.text_tokenizer.symbols(line))
            sources.append(torch.tensor([*self._before, *text, end, *self._after]))
        return sources, [len(source) for source in sources]

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        """Also gives the sources their tags, unless they were binarised with them."""
        super().load_dataset(split, *args, **kwargs)
        dataset = self.datasets[split]
        first = dataset.src[0].tolist()
        if self._after and first[:1] == self._after:  # fairseq also reads a pair backwards
            raise WumbrError(
                f"{self.languages[0]} in {self.cfg.data} was binarised as a target, with its tag "
                "at the other end; run `wumbr preprocess` for this direction"
            )
        if self._before and first[:1] != self._before:
            dataset.src = PrependTokenDataset(dataset.src, self._before[0])
        if self._after and first[-1:] != self._after:
            dataset.src = AppendTokenDataset(dataset.src, self._after[0])
        dataset.src_sizes = dataset.sizes[:, 0] = dataset.src.sizes
        if dataset.tgt is not None and self._forced and dataset.tgt[0][0] != self._forced[0]:
            dataset.tgt = PrependTokenDataset(dataset.tgt, self._forced[0])
            dataset.tgt_sizes = dataset.sizes[:, 1] = dataset.tgt.sizes

    # The search

    def build_generator(
        self, models: Any, args: Any, extra_gen_cls_kwargs: Any = None, **others: Any
    ) -> Any:
        """As in transformers, no special token is printed, and `<unk>` is one of them."""
        settings, indices = self.model.settings, self.tgt_dict.indices
        special = [UNKNOWN, *settings.special_symbols, *settings.language_tags.values()]
        unprinted = {indices[symbol] for symbol in special if symbol in indices}
        extra = {**(extra_gen_cls_kwargs or {}), "symbols_to_strip_from_output": unprinted}
        return super().build_generator(models, args, extra_gen_cls_kwargs=extra, **others)

    def inference_step(
        self,
        generator: Any,
        models: Any,
        sample: dict[str, Any],
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
    ) -> Any:
        """The `prefix_tokens` of `--prefix-size` are the references' own, so they have the tag."""
        source = sample["net_input"]["src_tokens"]
        if prefix_tokens is None and self._forced:
            prefix_tokens = source.new_tensor(self._forced).expand(len(source), -1)
        with torch.no_grad():
            return generator.generate(
                models,
                sample,
                prefix_tokens=prefix_tokens,
                constraints=constraints,
                bos_token=self._start,
            )
