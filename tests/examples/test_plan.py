"""The shipped settings, the design that they lead to, and the commands' edges."""

import json
import re
from collections import Counter, defaultdict
from dataclasses import fields
from itertools import product

import pytest
from harness import ROOT, run
from pipeline_rig import EXAMPLES, pipeline, planned, write_toy_corpus

# isort: split
from design import Design
from launch import slurm_resources
from settings import Settings, flag_value, load_settings

from fairseq_wumbr.core.errors import WumbrError

CORPORA = ("multi30k", "iwslt14", "wmt14")


def shipped(corpus, *overrides):
    return load_settings(EXAMPLES / corpus / "settings.ini", overrides)


def test_scripts_pass_shellcheck():
    scripts = sorted(EXAMPLES.glob("*/*.sh"))
    assert len(scripts) >= 4
    run("shellcheck", *scripts)


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs/pipelines.md").read_text(encoding="utf-8")
    assert [each.name for each in fields(Settings) if f"`{each.name}`" not in manual] == []


@pytest.mark.parametrize(
    ("corpus", "vocabularies", "expected"),
    [("iwslt14", (8848, 6632), 39_469_056), ("wmt14", (40480, 42720), 86_736_896)],
)
def test_models_have_the_papers_parameter_counts(corpus, vocabularies, expected):
    import torch
    from fairseq import options
    from fairseq.data import Dictionary
    from fairseq.models import ARCH_MODEL_REGISTRY
    from fairseq.tasks.translation import TranslationTask

    from fairseq_wumbr.posterior.shadow_weights import shadow_names

    dictionaries = [Dictionary(), Dictionary()]
    for dictionary, size in zip(dictionaries, vocabularies, strict=True):
        for number in range(size - len(dictionary)):
            dictionary.add_symbol(str(number))
    settings = shipped(corpus)
    flags = ["unused", *settings.model_flags, *settings.train_flags]
    args = options.parse_args_and_arch(options.get_training_parser(), flags)
    with torch.device("meta"):
        model = ARCH_MODEL_REGISTRY[args.arch].build_model(
            args, TranslationTask(args, *dictionaries)
        )
    shadows = set(shadow_names(model.state_dict()))
    assert sum(p.numel() for name, p in model.named_parameters() if name not in shadows) == expected


@pytest.mark.parametrize("corpus", CORPORA)
def test_every_baseline_has_the_budget_of_its_row(corpus):
    design = Design(shipped(corpus))

    def budget(name):
        system = design.systems[name]
        searches, samples = system.used.searches, system.used.samples
        by_estimator = {"pooled": (searches * samples) ** 2, "blocks": searches * samples**2}
        return by_estimator.get(system.estimator, 0)

    rows = [row for table in design.tables for row in table.rows if row.baseline]
    rows = [row for row in rows if not row.label.endswith(" rule")]
    assert all(budget(row.system) == budget(row.baseline) for row in rows)
    assert {budget(row.system) for row in rows} == {0, 400, 1600, 6400}


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["scaling_samples=30"],
        ["scaling_samples=20"],
        ["scaling_members=3"],
        ["seeds=1 2 3", "samples=1"],
    ],
)
def test_systems_fit_their_pools_and_only_samples_are_cut_short(overrides):
    settings = shipped("multi30k", *overrides)
    for system in Design(settings).systems.values():
        pool, used = system.pool, system.used
        assert used.members <= pool.members and used.samples <= pool.samples
        assert pool.search == "sampling" or used.samples == pool.samples
        assert used.aggregation == pool.aggregation
        # Neither one search on several members nor a sampled mixture has a smaller one in it.
        if pool.aggregation == "tok" or (
            pool.posterior == "mixture" and pool.members > settings.members
        ):
            assert used.members == pool.members


def draft(corpus, *overrides, only=None):
    steps = planned(corpus, *overrides, only=only)[2]
    return json.loads(steps["experiment"].files["draft.json"])


@pytest.mark.parametrize("corpus", CORPORA[1:])
def test_each_of_the_papers_scores_finds_a_system_that_is_scored_their_way(corpus):
    found = draft(corpus)
    published = {
        k: each["paper"] for k, each in found["experiment"]["systems"].items() if each["paper"]
    }
    counts = Counter(metric for scores in published.values() for metric in scores)
    assert counts == {"bleu": 12, "comet": 12, "labse": 10}
    assert all(found["sources"][name]["tokenised"] for name in published)


def test_the_figures_have_the_papers_panels():
    design = Design(shipped("iwslt14"))
    used = [design.systems[point.system].used for point in design.diversity if point.greedy]
    assert {(each.search, each.aggregation) for each in used} == {("beam", "tok")}
    assert {each.posterior for each in used} == {"unimodal", "snapshot", "mixture"}
    assert len({point.panel for point in design.coverage}) == 3

    curves = defaultdict(list)
    for point in design.scaling:
        system = design.systems[point.system].used
        curves[system.search, point.axis, point.series].append(point.x)
        assert point.x == (system.members if point.axis == "Members M" else system.samples)
    for search, level, posterior in product(
        ("sampling", "beam"), ("seq", "tok"), ("unimodal", "mixture")
    ):
        series = f"{level}, {posterior}"
        assert curves[search, "Members M", series] == [1, 2, 4, 8, 16, 32]
        assert curves[search, "Hypotheses N of each search", series] == [2, 5, 10, 20]


def test_steps_follow_their_inputs_and_no_pool_is_decoded_twice():
    steps = list(planned("wmt14", "shards=3")[2].values())
    for place, step in enumerate(steps):
        assert set(step.inputs.values()) <= {earlier.name for earlier in steps[:place]}
    decodings = [(*step.command, step.inputs["models"]) for step in steps if step.stage == "decode"]
    assert len(set(decodings)) == len(decodings) == 3 * sum(s.stage == "merge" for s in steps)


@pytest.mark.parametrize(
    ("part", "wanted", "unwanted"),
    [
        ("table1", "extend/long", r"M32|-T\d|-N1$|^model"),
        ("table5", "train/adam-4", "decode|choose"),
        ("figure1", "decode/beam-tok-snapshot-M4-N20", "adam|long|sampling|tune"),
        ("figure3", "decode/beam-tok-mixture-M32-N20", "adam|snapshot|builtin"),
    ],
)
def test_one_part_needs_only_some_steps_and_changes_none(part, wanted, unwanted):
    whole, steps = planned("iwslt14")[2], planned("iwslt14", only=[part])[2]
    assert wanted in steps and not [name for name in steps if re.search(unwanted, name)]
    assert all(step == whole[name] for name, step in steps.items() if name != "experiment")


def test_the_papers_recipe_is_the_authors_in_units_of_one_token():
    command = planned("iwslt14", "recipe=paper")[2]["train/ivon-1"].command
    tokens = 4096
    expected = {"lr": 0.15, "ess": 1e8 * tokens, "hess-init": 0.1 / tokens, "beta1": 0.9}
    expected |= {"beta2": 0.99999, "weight-decay": 1e-4 / tokens, "clip-radius": 0.001}
    for name, value in (expected | {"mc-samples": 2}).items():
        assert float(flag_value(command, f"--{name}")) == pytest.approx(value, rel=1e-5)
    assert flag_value(command, "--hessian-estimator") == "plain"
    accumulated = planned("multi30k", "recipe=paper", "train_flags=--max-tokens 50 --update-freq=2")
    assert float(flag_value(accumulated[2]["train/ivon-1"].command, "--ess")) == 1e10
    with pytest.raises(WumbrError, match="give train_flags a number for --max-tokens"):
        planned("multi30k", "recipe=paper", "train_flags=--batch-size 32")


@pytest.mark.parametrize("corpus", CORPORA)
def test_the_default_recipe_leaves_ivon_its_defaults(corpus):
    assert "--optimizer ivon --seed 1 " in planned(corpus)[2]["train/ivon-1"].command_line


def test_the_further_rows_have_baselines_that_cost_as_much_to_train():
    rows = Design(shipped("multi30k")).tables[1].rows
    labels = {row.system: row.label for row in rows}
    assert {row.label: labels.get(row.baseline) for row in rows[-12:]} == {
        "averaged epochs, no MBR": "best mean, no MBR",
        "averaged epochs, N = 20": "best mean, N = 20",
        "long run, no MBR": "tok, mixture, no MBR",
        "long run, N = 20": "tok, mixture",
        "Adam ensemble, no MBR": "tok, mixture, no MBR",
        "Adam ensemble": "tok, mixture",
        "best mean, tuned rule": "best mean, no MBR",
        "tok, mixture, tuned rule": "tok, mixture, no MBR",
        "best mean, plain beam search": None,
        "best mean, built-in rule": "best mean, plain beam search",
        "tok, mixture, plain beam search": None,
        "tok, mixture, built-in rule": "tok, mixture, plain beam search",
    }


def test_captions_follow_the_settings():
    changed = ["sampling_flags=--sampling-epsilon 0.02", "rerank_flags=--utility chrf"]
    changed += ["posteriors=unimodal", "extras=", "recipe=paper"]
    usual, other = json.dumps(draft("multi30k")), json.dumps(draft("multi30k", *changed))
    for words in (
        "Ancestral",
        "is BLEU",
        "The mixture",
        "Snapshot is",
        "tuned rule",
        "default recipe",
    ):
        assert words in usual and words not in other
    assert "Epsilon sampling" in other and "--utility chrf" in other and "paper's recipe" in other


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {"report"}),
        (["rerank_flags=--utility bleu:1,comet:1", "report_flags=--neural none"], {"rerank"}),
        (["rerank_flags=--utility comet --device cpu"], {"report"}),
        (["rerank_flags=--utility mine:f --device cuda"], {"rerank", "report"}),
        (["tune_flags=--features chrf,similarity"], {"tune", "rerank", "report"}),
    ],
)
def test_steps_with_a_neural_model_ask_slurm_for_a_gpu(overrides, expected):
    found = {step.stage for step in planned("wmt14", *overrides)[2].values() if step.gpu}
    assert found == {"train", "extend", "decode", *expected}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--time 3-0 --mem 32G -c 8", {"runtime": 4320, "mem_mb": 32768, "cpus_per_task": 8}),
        ("-t 1:30:01 --mem-per-cpu=500", {"runtime": 91, "mem_mb_per_cpu": 500}),
        ("--time=5:30 -p a -p b", {"runtime": 6, "slurm_partition": "b"}),
        ("-N 1 --ntasks=1 --cpus-per-gpu 4", {"nodes": 1, "tasks": 1, "cpus_per_gpu": 4}),
        ("--gres gpu:1 --mail-type END", {"gres": "gpu:1", "slurm_extra": "--mail-type END"}),
    ],
)
def test_flags_of_sbatch_become_resources(flags, expected):
    assert slurm_resources(flags.split()) == expected


@pytest.mark.parametrize(("flags", "resumes"), [("", True), ("--retain-dropout", False)])
def test_decoding_resumes_where_it_can(flags, resumes):
    steps = planned("multi30k", "shards=2", f"decode_flags={flags}")[2].values()
    assert {"--mbr-resume" in step.command for step in steps if step.stage == "decode"} == {resumes}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "no setting seed; did you mean seeds?"),
        ("samples", "NAME=VALUE"),
        ("samples=many", "cannot read samples"),
        ("samples=0", "samples must be from 1"),
        ("temperatures=nan", "temperatures must be"),
        ("seeds=1 1", "repeats"),
        ("seeds=1", "seeds must list 2 to 32"),
        ("searches=greedy", "choose from sampling, beam"),
        ("sweep_searches=", "figure 1"),
        ("recipe=ours", "choose from default, paper"),
        ("max_epoch=4", "snapshots do not fit"),
        ("decode_flags='open", "cannot read decode_flags"),
    ],
)
def test_bad_settings_are_named(override, message):
    with pytest.raises(WumbrError, match=re.escape(message)):
        shipped("multi30k", override)


def test_settings_as_windows_saves_them(tmp_path):
    text = (EXAMPLES / "wmt14/settings.ini").read_text()
    (tmp_path / "s.ini").write_bytes(text.rstrip().replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_settings(tmp_path / "s.ini", []) == shipped("wmt14")


def test_missing_data_is_one_message_and_no_folder(tmp_path):
    data = write_toy_corpus(tmp_path / "raw")
    (data / "val.en").unlink()
    result = pipeline("multi30k", tmp_path / "work", data, {}, check=False)
    assert result.returncode == 1
    assert result.stderr == f"error: --data {data} must be a folder that holds val.en\n"
    assert not (tmp_path / "work").exists()
