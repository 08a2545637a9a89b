"""Write a pool file from a Hugging Face model that `wumbr import` cannot convert.

    python examples/huggingface/write_pool.py google-t5/t5-small dev.en dev.jsonl \\
        --prefix "translate English to German: "

That is a sequence-to-sequence model such as T5 or Marian, or an LLM with a chat template. A beam
search gives the candidates and epsilon sampling the references, as the built-in rule needs.
"""

import argparse
import json
import math
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tqdm import tqdm
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    LogitsProcessorList,
)

from fairseq_wumbr.core.atomic import atomic_path, refuse_replacing_input
from fairseq_wumbr.core.errors import WumbrError, exit_on_error
from fairseq_wumbr.core.signature import format_signature
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.mbr.builtin_rule import BEAM, EPSILON, REFERENCES
from fairseq_wumbr.published.vocabulary import READERS

# A model's generation config may set these to other values, which would bias the search or samples.
NEUTRAL = {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "length_penalty": 1.0}


def draw_token(epsilon: float, _tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Draw a token for each row by epsilon sampling, and mask all others for a greedy search.

    At most 1 / epsilon tokens can pass. Drawing among those is much faster on a CPU than the
    library's sampling, which goes over the whole vocabulary several times.
    """
    top = logits.softmax(-1).topk(min(logits.shape[1], math.ceil(1 / epsilon)))
    kept = top.values * (top.values >= top.values[:, :1].clamp(max=epsilon))
    chosen = top.indices.gather(1, torch.multinomial(kept, 1))
    return torch.full_like(logits, -math.inf).scatter_(1, chosen, 0.0)


def load(name: str) -> tuple[Any, Any]:
    """The tokenizer and the model. A refusal comes before the weights are downloaded."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # The import knows each family with its own tokenizers. BARThez, for one, has another.
        if type(tokenizer).__name__.removesuffix("Fast") in READERS.get(config.model_type, ()):
            raise WumbrError(
                f"{name} is a model for our own decoder; convert it with `wumbr import "
                f"{shlex.quote(name)} --output DIR`, and then run `wumbr translate DIR`"
            )
        if config.is_encoder_decoder:
            return tokenizer, AutoModelForSeq2SeqLM.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.chat_template:
            raise WumbrError(
                f"{name} has neither an encoder nor a chat template, so it would only continue the "
                "source; name a model that was tuned to follow instructions"
            )
        # An LLM writes on from the end of each row, so the padding must come first.
        tokenizer.padding_side = "left"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer, AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise WumbrError(f"cannot load {name}: {str(error).splitlines()[0]}") from None


class Decoder:
    def __init__(self, args: argparse.Namespace):
        self._args = args
        self._tokenizer, model = load(args.model)
        self._has_encoder = model.config.is_encoder_decoder
        self._model = model.to(args.device, getattr(torch, args.precision)).eval()
        self._forced = {}
        # A multilingual tokenizer adds a language tag to every source, and English is its default.
        is_multilingual = hasattr(self._tokenizer, "src_lang")
        if is_multilingual and not (args.source_language and args.language_token):
            raise WumbrError(
                f"{args.model} is multilingual, and cannot guess the two languages; give "
                "--source-language and --language-token"
            )
        if args.source_language:
            language = args.source_language
            if not is_multilingual or language not in self._tokenizer.get_vocab():
                raise WumbrError(f"--source-language {language} is no language of {args.model}")
            self._tokenizer.src_lang = language
        if args.language_token:
            if args.language_token not in self._tokenizer.get_vocab():
                raise WumbrError(f"--language-token {args.language_token} is not in the vocabulary")
            self._forced["forced_bos_token_id"] = self._tokenizer.get_vocab()[args.language_token]

    @torch.inference_mode()
    def pools(self, sources: Sequence[str]) -> Iterator[dict[str, Any]]:
        args = self._args
        inputs = self._encode([args.prefix + source for source in sources]).to(args.device)
        candidates = self._search(
            inputs, args.beam, num_beams=args.beam, num_return_sequences=args.beam
        )
        pools = [{"hypotheses": own} for own in candidates]
        if args.references:
            copies = {
                name: ids.repeat_interleave(args.references, 0) for name, ids in inputs.items()
            }
            if self._has_encoder:  # which need not run again for each copy
                encoded = self._model.get_encoder()(**inputs)
                encoded.last_hidden_state = encoded[0].repeat_interleave(args.references, 0)
                copies["encoder_outputs"] = encoded
            samples = self._search(
                copies,
                args.references,
                num_beams=1,
                logits_processor=LogitsProcessorList([partial(draw_token, args.epsilon)]),
            )
            pools = [pool | {"references": own} for pool, own in zip(pools, samples, strict=True)]
        return iter(pools)

    def _encode(self, texts: list[str]) -> Any:
        """A padded batch. An LLM gets each text as a user's message."""
        if self._has_encoder:
            return self._tokenizer(texts, padding=True, return_tensors="pt")
        return self._tokenizer.apply_chat_template(
            [[{"role": "user", "content": text}] for text in texts],
            add_generation_prompt=True,
            enable_thinking=False,  # a model's reasoning would use up the length limit
            padding=True,
            return_dict=True,
            return_tensors="pt",
            tokenizer_kwargs={"return_token_type_ids": False},
        )

    def _search(self, inputs: Any, size: int, **flags: Any) -> list[list[dict[str, Any]]]:
        """`size` hypotheses for each source."""
        found = self._model.generate(
            **inputs,
            **flags,
            **NEUTRAL,
            **self._forced,
            do_sample=False,
            pad_token_id=self._tokenizer.pad_token_id,
            max_new_tokens=2 * inputs["input_ids"].shape[1] + 10,
            output_logits=True,
            return_dict_in_generate=True,
        )
        # Each row begins with the decoder's start token, or with an LLM's whole prompt.
        start = 1 if self._has_encoder else inputs["input_ids"].shape[1]
        tokens = found.sequences[:, start:]
        ends = torch.isin(
            tokens, torch.tensor(self._model.generation_config.eos_token_id).to(tokens)
        )
        real = ends.cumsum(1) - ends.long() == 0
        # Beam search reorders its rows, so find each hypothesis's row in the logits of each step.
        rows = found.get("beam_indices")
        if rows is None:
            rows = torch.arange(len(tokens)).to(tokens)[:, None].expand_as(tokens)
        # These logits are the model's own, before any truncation.
        steps = [
            logits.float().log_softmax(-1)[rows[:, step], tokens[:, step]]
            for step, logits in enumerate(found.logits[: tokens.shape[1]])
        ]
        logprobs = torch.stack(steps, 1).where(real, 0).sum(1)
        texts = self._tokenizer.batch_decode(
            tokens.where(real, self._tokenizer.pad_token_id), skip_special_tokens=True
        )
        entries = [
            {"text": text, "logprob": logprob, "score": logprob / length}
            for text, logprob, length in zip(
                texts, logprobs.tolist(), real.sum(1).tolist(), strict=True
            )
        ]
        return [entries[first : first + size] for first in range(0, len(entries), size)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("model", help="a name on the hub, or a folder")
    add("source", help="one sentence on each line")
    add("output", help="the pool file to write")
    add(
        "--prefix",
        default="",
        help="an instruction to put before each source, for T5 or an LLM",
    )
    add("--source-language", help="the source's language code, for a model such as NLLB-MoE")
    add("--language-token", help="the target language's tag, with which such a model begins")
    add("--beam", type=int, default=BEAM, help="the number of candidates (default: %(default)s)")
    add(
        "--references",
        type=int,
        default=REFERENCES,
        help="the number of samples to draw as pseudo-references (default: %(default)s)",
    )
    add(
        "--epsilon",
        type=float,
        default=EPSILON,
        help="never sample a token with a lower probability (default: %(default)s)",
    )
    add("--batch-size", type=int, default=4, help="sentences in each batch (default: 4)")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--precision", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--seed", type=int, default=1)
    args = parser.parse_args()
    if min(args.beam, args.batch_size) < 1 or args.references < 0 or not 0 < args.epsilon < 1:
        parser.error(
            "--beam and --batch-size start at 1, --references at 0; --epsilon is in (0, 1)"
        )
    return args


@exit_on_error()
def main() -> None:
    args = parse_arguments()
    refuse_replacing_input(args.output, "the output", [args.source])
    sources = list(read_lines(args.source))
    provenance = {"input": "huggingface", "model": args.model, "search": "beam"}
    sampling = {"epsilon": args.epsilon, "precision": args.precision, "seed": args.seed}
    signature = format_signature(provenance | sampling)
    # Batches of similar length need less padding, and a pool file's records may be in any order.
    order = sorted(range(len(sources)), key=lambda number: -len(sources[number]))
    with atomic_path(args.output) as temporary, temporary.open("w", encoding="utf-8") as file:
        decoder = Decoder(args)
        torch.manual_seed(args.seed)
        for start in tqdm(range(0, len(order), args.batch_size), unit=" batches", disable=None):
            ids = order[start : start + args.batch_size]
            for number, pool in zip(ids, decoder.pools([sources[i] for i in ids]), strict=True):
                head = {
                    "version": 1,
                    "id": number,
                    "total": len(sources),
                    "source": sources[number],
                }
                print(json.dumps(head | pool | {"signature": signature}), file=file)


if __name__ == "__main__":
    main()
