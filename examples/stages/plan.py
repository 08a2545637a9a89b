"""Turns the settings into steps. Every command of the pipelines is spelled out here."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import captions
import msgspec
from corpora import CUSTOM, Corpus
from design import Decoding, Design, Selection
from run_files import given_checkpoints
from settings import Settings, flag_value
from steps import Step

from fairseq_wumbr.core.errors import WumbrError
from fairseq_wumbr.core.pool import MAX_HYPOTHESES
from fairseq_wumbr.formats.lines import read_lines
from fairseq_wumbr.report.experiment import PARTS, VERSION, Experiment, Part, System, Table

STAGES = (
    *("fetch", "prepare", "train", "extend", "choose", "model"),
    *("decode", "merge", "tune", "rerank", "experiment", "report"),
)
POOL, RULE, SUMMARY = "pool.jsonl.gz", "rule.json", "summary.json"
PLUGIN = ("--user-dir", "fairseq_wumbr")
# The utilities and features that are neural models.
NEURAL = re.compile("comet|embedding|bertscore|similarity|mbrs:")


def plan_steps(
    settings: Settings, corpus: Corpus, paper: Path, only: Sequence[Part] | None = None
) -> dict[str, Step]:
    """The steps by name, each after its inputs. `paper` is a table of published scores, if any.

    `only` names the tables and figures to make. It changes no step but the last two, so a later
    run for the whole report finds the others done.
    """
    design = Design(settings)
    tabled = {row.system for table in design.tables for row in table.rows}
    # The paper's corpora are also scored on Moses tokens, which only fairseq's H- lines have.
    printed = {design.systems[name].pool for name in tabled if corpus.archives}
    curves = {point.system for point in design.coverage}

    found = [*_data_steps(settings, corpus), *_training_steps(settings, corpus)]
    for pool in design.pools.values():
        found += _decoding_steps(settings, corpus, pool, pool in printed)
    for name, system in design.systems.items():
        found += _reranking_steps(settings, corpus, system, keep_pool=name in curves)
    steps = {step.name: step for step in sorted(found, key=lambda s: STAGES.index(s.stage))}

    experiment = _describe_experiment(settings, corpus, design, paper, only or PARTS)
    if only:
        wanted = ["prepare", *(f"rerank/{name}" for name in experiment.systems)]
        wanted += experiment.greedy.values()
        if "table5" in only:
            wanted += [name for name in steps if name.startswith(("train/", "extend/long"))]
        steps = _needed_for(wanted, steps)

    sources = {}  # for each system, where experiment.py finds its costs and its tokens
    for name in experiment.systems:
        pool, used = design.systems[name].pool, design.systems[name].used
        sources[name] = {
            "decoded_by": _shards(settings, pool),
            "share": used.members * used.samples / (pool.members * pool.samples),
            "tokenised": name in experiment.tabled and pool in printed,
        }
    draft = {"experiment": experiment, "sources": sources, "steps": list(steps)}
    files = {"draft.json": msgspec.json.encode(draft).decode()}
    command = ["experiment.py", "draft.json", corpus.target]
    steps["experiment"] = Step("experiment", command, {name: name for name in steps}, files)

    command = ["wumbr", "report", "in/experiment", "--output", ".", *settings.report_flags]
    is_neural = flag_value(settings.report_flags, "--neural") != "none"
    gpu = _uses_gpu(settings.report_flags, is_neural)
    steps["report"] = Step("report", command, {"experiment": "experiment"}, gpu=gpu)
    return steps


def _needed_for(wanted: Iterable[str], steps: dict[str, Step]) -> dict[str, Step]:
    needed = set(wanted)
    for step in reversed(steps.values()):
        if step.name in needed:
            needed.update(step.inputs.values())
    return {name: step for name, step in steps.items() if name in needed}


# From the raw data to binarised text


def _data_steps(settings: Settings, corpus: Corpus) -> Iterator[Step]:
    languages = [corpus.source, corpus.target]
    files = _stamps(corpus.files.values()) if corpus.files else {}
    if settings.corpus == CUSTOM:
        force = [] if settings.check_alignment else ["--force"]
        paths = {name: str(path.resolve()) for name, path in corpus.files.items()}
        yield Step("fetch", ["fetch_own.py", *force], {}, files | {"files.json": json.dumps(paths)})
        command = ["prepare_text.py", "in/fetch/raw", *languages, str(settings.subwords)]
        if corpus.binarised:
            command = ["prepare_binarised.py", *force, "in/fetch/raw", *languages]
            command += corpus.detokenize
    else:
        local = ["--data", str(corpus.data.resolve())] if corpus.data else []
        yield Step("fetch", ["fetch.py", settings.corpus, *local], {}, files)
        command = ["prepare.py", settings.corpus, "in/fetch/raw", str(settings.subwords)]
    yield Step("prepare", command, {"fetch": "fetch"})

    if settings.has_extra("rule"):
        reference = ["--reference", corpus.valid_reference] if corpus.valid_reference else []
        command = ["choose_dev.py", *reference, "in/data/bin", *languages]
        command += [str(settings.tune_sentences), *corpus.detokenize]
        yield Step("choose/dev", command, {"data": "prepare", "fetch": "fetch"})


def _stamps(paths: Iterable[Path]) -> dict[str, str]:
    """A file with the sizes and times of a user's files, so that a change gives a new folder."""
    found = (path.stat() for path in paths)
    return {"stamps.json": json.dumps([(each.st_size, each.st_mtime_ns) for each in found])}


# Training, and choosing the members of each posterior


def paper_flags(settings: Settings) -> list[str]:
    """IVON as the paper's authors ran it, in our units.

    Their optimizer takes the gradient of the loss summed over a batch's B tokens, and ours that of
    the mean. The same run therefore has ess × B, and the initial Hessian and the weight decay / B.
    """
    flags = (*settings.model_flags, *settings.train_flags, *settings.ivon_flags)
    size, accumulated = flag_value(flags, "--max-tokens"), flag_value(flags, "--update-freq") or "1"
    # They published a command for IWSLT14 only. For WMT14 the paper's text gives these two values,
    # and the batch is that of their command.
    lr, beta2, batch = "0.15", "0.99999", []
    if settings.corpus == "wmt14":
        lr, beta2, batch = "0.1", "0.9999", ["--update-freq", "1"]
        accumulated = flag_value(settings.ivon_flags, "--update-freq") or "1"
    if not (size and size.isdecimal() and accumulated.isdecimal()) or "--sentence-avg" in flags:
        raise WumbrError(
            "recipe=paper converts its flags by the tokens in a batch; give train_flags a number "
            "for --max-tokens, at most one for --update-freq, and no --sentence-avg"
        )
    tokens = max(1, int(size) * int(accumulated))
    return [
        *("--lr", lr, "--ess", f"{1e8 * tokens:g}", "--hess-init", f"{0.1 / tokens:g}"),
        *("--beta1", "0.9", "--beta2", beta2, "--weight-decay", f"{1e-4 / tokens:g}"),
        *("--clip-radius", "0.001", "--mc-samples", "2", "--hessian-estimator", "plain", *batch),
    ]


def _training_flags(settings: Settings, optimizer: str, seed: int) -> list[str]:
    flags = ["in/data/bin", *settings.model_flags, *settings.train_flags]
    if settings.corpus == CUSTOM:
        flags += ["-s", settings.source, "-t", settings.target]
    if optimizer == "ivon":
        recipe = paper_flags(settings) if settings.recipe == "paper" else []
        flags += [*PLUGIN, "--optimizer", "ivon", *recipe, *settings.ivon_flags]
    else:
        flags += ["--optimizer", "adam", *settings.adam_flags]
    return [*flags, "--seed", str(seed)]


def _train(settings: Settings, name: str, seed: int) -> Step:
    optimizer, keep = name.partition("-")[0], []
    command = ["train.py", *_training_flags(settings, optimizer, seed)]
    command += ["--max-epoch", str(settings.max_epoch), "--patience", str(settings.patience or -1)]
    if optimizer == "ivon":  # any of these runs may turn out to be the best
        keep = ["--keep-snapshots", str(settings.members)]
        keep += ["--snapshots-from", str(settings.first_snapshot_epoch)]
        keep += ["--keep-average", str(settings.average_epochs)]
    elif name == "adam" and settings.has_extra("cycles"):
        command.append("--keep-all")
    inputs = {"data": "prepare"}
    return Step(f"train/{name}", command, inputs, unhashed=keep, resumes_from="*", gpu=True)


def _adopt(name: str, given: str, setting: str) -> Step:
    chosen, epochs = given_checkpoints(given, setting)
    command = ["adopt.py", str(Path(given).expanduser().resolve())]
    return Step(f"train/{name}", command, {"data": "prepare"}, _stamps([chosen, *epochs.values()]))


def _choose(name: str, runs: list[Step], *flags: str) -> Step:
    inputs = {run.name.removeprefix("train/"): run.name for run in runs}
    return Step(f"choose/{name}", ["choose.py", *(f"in/{run}" for run in inputs), *flags], inputs)


def _training_steps(settings: Settings, corpus: Corpus) -> Iterator[Step]:
    seeds = settings.seeds
    if settings.runs:
        runs = [_adopt(f"run-{n}", path, "runs") for n, path in enumerate(settings.runs, 1)]
        adams = [_adopt(f"adam-{n}", p, "adam_runs") for n, p in enumerate(settings.adam_runs, 1)]
    else:
        runs = [_train(settings, f"ivon-{seed}", seed) for seed in seeds]
        names = ["adam", *(f"adam-{seed}" for seed in seeds[1:])][: settings.adam_members]
        adams = [_train(settings, name, seed) for name, seed in zip(names, seeds, strict=False)]
    yield from (*runs, *adams)

    yield (ranking := _choose("runs", runs))
    if len(adams) > 1:
        yield _choose("adam", adams)
    if "snapshot" in settings.posteriors:
        members = ["--members", str(settings.members)] if len(runs) != settings.members else []
        first = str(settings.first_snapshot_epoch)
        yield _choose("snapshots", runs, "--snapshots-from", first, *members)
    if settings.has_extra("average"):
        yield _choose("average", runs, "--average", str(settings.average_epochs))
    if settings.has_extra("long_run"):
        command = ["train.py", *_training_flags(settings, "ivon", seeds[0]), "--patience", "-1"]
        for run in ranking.inputs:
            command += ["--as-long-as", f"in/{run}"]
        inputs = {"data": "prepare", **ranking.inputs}
        yield Step("extend/long", command, inputs, resumes_from="*", gpu=True)
    if settings.has_extra("cycles"):
        command = ["cycles.py", *_training_flags(settings, "adam", seeds[0])]
        command += ["--trunk", "in/adam", "--cycles", str(settings.members)]
        inputs = {"data": "prepare", "adam": "train/adam"}
        yield Step("extend/cycles", command, inputs, resumes_from="*", gpu=True)

    # What `wumbr translate` needs, as copies, so that the folder can go to another machine.
    subwords = "" if corpus.binarised else "bpe.codes" if corpus.archives else "spm.model"
    copied = "in/data/bin/dict.*.txt" + (f" in/data/{subwords}" if subwords else "")
    command = ["sh", "-c", f"cp in/runs/1.pt model.pt && cp {copied} ."]
    yield Step("model", command, {"runs": "choose/runs", "data": "prepare"})


# Decoding and reranking


def _checkpoints(settings: Settings, pool: Decoding) -> tuple[str, list[str], int]:
    """The step that has a decoding's checkpoints, their names, and the draws from each."""
    if pool.posterior == "long":
        return "extend/long", ["best.pt"], 0
    if pool.posterior == "adam" and settings.adam_members == 1:
        return "train/adam-1" if settings.runs else "train/adam", ["best.pt"], 0
    if pool.posterior == "unimodal":
        return "choose/runs", ["1.pt"], pool.members
    steps = {"adam": "choose/adam", "adams": "choose/adam", "cycles": "extend/cycles"}
    steps |= {"snapshot": "choose/snapshots", "average": "choose/average"}
    count, draws = pool.members, 0
    if pool.posterior == "mixture" and pool.members > settings.members:
        count, draws = settings.members, pool.members // settings.members
    return steps.get(pool.posterior, "choose/runs"), [f"{n + 1}.pt" for n in range(count)], draws


def _shards(settings: Settings, pool: Decoding) -> list[str]:
    if settings.shards == 1:
        return [f"decode/{pool.name}"]
    return [f"decode/{pool.name}-shard{index}" for index in range(settings.shards)]


def _pool_step(settings: Settings, pool: Decoding) -> str:
    return f"{'decode' if settings.shards == 1 else 'merge'}/{pool.name}"


def _decoding_steps(
    settings: Settings, corpus: Corpus, pool: Decoding, printed: bool
) -> Iterator[Step]:
    size = pool.searches * pool.samples
    if size > MAX_HYPOTHESES:
        names = "samples" if pool.members == settings.members else "samples or scaling_members"
        raise WumbrError(
            f"decode/{pool.name} would have {size:,} hypotheses for each sentence, and the limit "
            f"is {MAX_HYPOTHESES:,}; lower {names}"
        )
    models, checkpoints, draws = _checkpoints(settings, pool)
    command = ["fairseq-generate", "in/data/bin", *PLUGIN, "-s", corpus.source, "-t", corpus.target]
    if pool.dev:
        command += ["--gen-subset", "valid"]
    command += ["--path", ":".join(f"in/models/{name}" for name in checkpoints)]
    command += ["--mbr-aggregation", pool.aggregation, "--posterior-samples", str(draws)]
    if draws:
        command += ["--posterior-temperature", f"{pool.temperature:g}"]
    command += ["--beam", str(pool.samples)]
    if pool.search == "sampling":
        command += ["--sampling", "--nbest", str(pool.samples), *settings.sampling_flags]
    if pool.references:
        command += ["--mbr-reference-samples", str(pool.references)]
        command += ["--sampling-epsilon", str(captions.RULE_EPSILON)]
    command += ["--mbr-nbest", str(size)] if printed else ["--quiet"]
    if pool.search == "builtin":
        command += ["--mbr-rule", "builtin"]
    else:  # Reranking chooses later. Pseudo-references are drawn only for a utility: the cheapest.
        command += ["--mbr-utility", "exact" if pool.references else "none"]
    command += ["--mbr-output", POOL, "--seed", "1", *corpus.detokenize, *settings.decode_flags]
    if "--retain-dropout" not in command:  # a resumed run could not repeat the dropout masks
        command.append("--mbr-resume")

    inputs = {"data": "choose/dev" if pool.dev else "prepare", "models": models}
    shards = _shards(settings, pool)
    # A hypothesis is about 100 bytes in a pool file and its copies, and 600 in fairseq's lines.
    written = (size + pool.references) * (700 if printed else 100) // len(shards)
    for index, name in enumerate(shards):
        flags = ["--num-shards", str(len(shards)), "--shard-id", str(index)] if shards[1:] else []
        step = Step(name, command + flags, inputs, resumes_from=f"{POOL}.resume", gpu=True)
        yield replace(step, bytes_per_sentence=written)
    if len(shards) > 1:
        inputs = {str(index): name for index, name in enumerate(shards)}
        command = ["wumbr", "merge", *(f"in/{each}/{POOL}" for each in inputs), "--output", POOL]
        yield Step(_pool_step(settings, pool), command, inputs)


def _reranking_steps(
    settings: Settings, corpus: Corpus, system: Selection, keep_pool: bool
) -> Iterator[Step]:
    command = ["wumbr", "rerank", f"in/pool/{POOL}", "--source", "in/data/source.txt"]
    inputs, gpu = {"pool": _pool_step(settings, system.pool), "data": "prepare"}, False
    if system.used.searches < system.pool.searches:
        command += ["--members", str(system.used.searches)]
    if system.used.samples < system.pool.samples:
        command += ["--samples", str(system.used.samples)]

    if system.estimator == "none":
        command += ["--utility", "none"]
    elif system.estimator == "builtin":
        command += ["--rule", "builtin"]
    elif system.estimator == "rule":
        flags = with_tokenizer(settings.tune_flags, corpus)
        gpu, inputs["rule"] = _uses_gpu(flags), f"tune/{system.name}"
        tune = ["wumbr", "tune", f"in/pool/{POOL}", "--reference", "in/dev/reference.txt"]
        dev = {"pool": _pool_step(settings, system.dev), "dev": "choose/dev"}
        yield Step(inputs["rule"], [*tune, "--output", RULE, *flags], dev, gpu=gpu)
        command += ["--rule", f"in/rule/{RULE}"]
    else:
        flags = list(settings.rerank_flags)
        if "bleu" in (flag_value(flags, "--utility") or "bleu"):
            flags = with_tokenizer(flags, corpus)
        command += ["--estimator", system.estimator, *flags]
        gpu = _uses_gpu(flags)
    if keep_pool:  # with its confidence scores, for Figure 2
        command += ["--output", POOL]
    yield Step(f"rerank/{system.name}", [*command, "--json", SUMMARY], inputs, gpu=gpu)


def with_tokenizer(flags: Sequence[str], corpus: Corpus) -> list[str]:
    if corpus.tokenize == "13a" or flag_value(flags, "--tokenize"):
        return list(flags)
    return [*flags, "--tokenize", corpus.tokenize]


def _uses_gpu(flags: Sequence[str], is_neural: bool = False) -> bool:
    """A user's own function may be neural too, which only --device can tell us."""
    if device := flag_value(flags, "--device"):
        return not device.startswith("cpu")
    return is_neural or bool(NEURAL.search(" ".join(flags)))


# The report


def _describe_experiment(
    settings: Settings, corpus: Corpus, design: Design, paper: Path, parts: Sequence[Part]
) -> Experiment:
    """experiment.json, as far as it is known before anything has run."""
    tables = []
    if {"table1", "table2", "table3"} & set(parts):
        tables = design.tables
    elif "table4" in parts:
        for table in design.tables:
            rows = [msgspec.structs.replace(r, baseline=None) for r in table.rows if r.example]
            tables.append(Table(table.title, rows))
    figures = {"figure1": design.diversity, "figure2": design.coverage, "figure3": design.scaling}
    for part in figures:
        if part not in parts:
            figures[part] = []
        elif not figures[part] and parts != PARTS:
            raise WumbrError(f"--only {part} needs {part[-1]} in the setting figures; add it")

    published = {}
    for row in csv.DictReader(read_lines(paper)) if paper.exists() else []:
        name = row.pop("system")
        published[name] = {metric: float(score) for metric, score in row.items() if score}
    systems = {}
    names = [row.system for table in tables for row in table.rows]
    for name in names + [point.system for points in figures.values() for point in points]:
        used = design.systems[name].used
        systems[name] = System(
            f"files/{name}.txt",
            effective_beam=used.members * used.samples,
            paper=published.get(name, {}),
        )
    flags = {
        "Decoding": (*corpus.detokenize, *settings.decode_flags),
        "Sampling": settings.sampling_flags,
        "Reranking": settings.rerank_flags,
        "Tuning": settings.tune_flags,
    }
    greedy = {name: _pool_step(settings, pool) for name, pool in design.greedy.items()}
    return Experiment(
        version=VERSION,
        title=settings.title or corpus.title,
        source="files/source.txt",
        reference="files/reference.txt",
        systems=systems,
        tables=tables,
        parts=tuple(part for part in PARTS if part in parts),
        recipe=captions.recipe(settings),
        hyperparameters={title: " ".join(words) for title, words in flags.items() if words},
        lowercase=corpus.lowercased,
        tokenize=corpus.tokenize,
        greedy=greedy if figures["figure1"] else {},
        diversity=figures["figure1"],
        coverage=figures["figure2"],
        scaling=figures["figure3"],
        captions=captions.figure_captions(settings),
    )
