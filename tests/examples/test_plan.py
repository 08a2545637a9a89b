"""The shipped settings, the design that they lead to, and the commands' edges."""

import json
import re
from dataclasses import fields

import pytest
from harness import ROOT, run
from pipeline_rig import EXAMPLES, pipeline, write_toy_corpus

# isort: split
from design import Design
from pipeline import slurm_flags
from plan import plan_tasks
from settings import ExperimentConfig, load_settings
from train import best_epoch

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
    assert [each.name for each in fields(ExperimentConfig) if f"`{each.name}`" not in manual] == []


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

    rows = [row for table in design.layout["tables"] for row in table["rows"] if row["baseline"]]
    rows = [row for row in rows if not row["system"].endswith("-rule")]
    assert all(budget(row["system"]) == budget(row["baseline"]) for row in rows)
    assert {budget(row["system"]) for row in rows} == {0, 400, 1600, 6400}


@pytest.mark.parametrize(
    "overrides", [[], ["scaling_samples=30"], ["scaling_members=3"], ["seeds=1 2 3", "samples=1"]]
)
def test_systems_fit_their_pools_and_only_samples_are_cut_short(overrides):
    for system in Design(shipped("multi30k", *overrides)).systems.values():
        assert system.used.members <= system.pool.members
        assert system.used.samples <= system.pool.samples
        assert system.pool.search == "sampling" or system.used == system.pool
        assert system.pool.aggregation == "seq" or system.used.members == system.pool.members


@pytest.mark.parametrize("corpus", CORPORA[1:])
def test_each_of_the_papers_rows_finds_its_system(corpus):
    tasks = plan_tasks(shipped(corpus), None, EXAMPLES / corpus / "paper.csv")
    systems = json.loads(tasks[-2].files["recipe.json"])["systems"]
    assert sum("comet" in system["paper"] for system in systems.values()) == 12


def test_tasks_follow_their_inputs_and_no_pool_is_decoded_twice():
    tasks = plan_tasks(shipped("wmt14", "shards=3"), None, EXAMPLES / "none.csv")
    for place, task in enumerate(tasks):
        assert set(task.inputs.values()) <= {earlier.name for earlier in tasks[:place]}
    decodings = [(*task.command, task.inputs["models"]) for task in tasks if task.stage == "decode"]
    assert len(set(decodings)) == len(decodings) == 3 * sum(t.stage == "merge" for t in tasks)


def recipe(*overrides):
    tasks = plan_tasks(shipped("multi30k", *overrides), None, EXAMPLES / "none.csv")
    return json.loads(tasks[-2].files["recipe.json"])


def test_the_extra_rows_have_baselines_that_cost_as_much_to_train():
    rows = recipe()["layout"]["tables"][1]["rows"]
    labels = {row["system"]: row["label"] for row in rows}
    assert {row["label"]: labels[row["baseline"]] for row in rows[-8:]} == {
        "averaged epochs, no MBR": "best mean, no MBR",
        "averaged epochs, N = 20": "best mean, N = 20",
        "long run, no MBR": "tok, mixture, no MBR",
        "long run, N = 20": "tok, mixture",
        "Adam ensemble, no MBR": "tok, mixture, no MBR",
        "Adam ensemble": "tok, mixture",
        "best mean, tuned rule": "best mean, no MBR",
        "tok, mixture, tuned rule": "tok, mixture, no MBR",
    }


def test_captions_follow_the_settings():
    usual = json.dumps(recipe())
    changed = ["sampling_flags=--sampling-epsilon 0.02", "rerank_flags=--utility chrf"]
    other = json.dumps(recipe(*changed, "posteriors=unimodal", "extras="))
    for words in ("Ancestral", "utility is BLEU", "The mixture", "Snapshot is", "long run", "rule"):
        assert words in usual and words not in other
    assert "Epsilon sampling" in other and "utility is chrF" in other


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
def test_stages_with_a_neural_model_ask_slurm_for_a_gpu(overrides, expected):
    settings = shipped("wmt14", *overrides)
    flags = slurm_flags(settings, plan_tasks(settings, None, EXAMPLES / "none.csv"))
    found = {stage for stage, words in flags.items() if words == ("--gres", "gpu:1")}
    assert found == {"train", "extend", "decode", *expected}


@pytest.mark.parametrize("corpus", CORPORA[1:])
def test_post_norm_models_follow_the_manuals_advice(corpus):
    settings = shipped(corpus)
    ivon, adam = (
        float(flags[flags.index("--lr") + 1])
        for flags in (settings.ivon_flags, settings.adam_flags)
    )
    assert ivon == pytest.approx(7 * adam)
    advice = " ".join(settings.ivon_flags[2:])
    manual = (ROOT / "docs/train.md").read_text(encoding="utf-8")
    assert advice in re.sub(r" \\\n\+ +", " ", manual)


@pytest.mark.parametrize(("flags", "resumes"), [("", True), ("--retain-dropout", False)])
def test_decoding_resumes_where_it_can(flags, resumes):
    settings = shipped("multi30k", "shards=2", f"decode_flags={flags}")
    tasks = plan_tasks(settings, None, EXAMPLES / "none.csv")
    decodings = [task for task in tasks if task.stage == "decode"]
    assert {"--mbr-resume" in task.command for task in decodings} == {resumes}
    assert {tuple(task.keeps) for task in decodings} == {("pool.jsonl.gz.resume",)}


@pytest.mark.parametrize(
    ("scores", "maximize", "patience", "expected"),
    [
        ([3, 2, 1], False, 2, (3, None)),
        ([3, 2, 1], True, 2, (1, 3)),
        ([1, 5, 5, 4], True, 3, (2, None)),
        # A resumed run trained on, and got better. An unbroken one would have stopped.
        ([1, 5, 4, 4, 9], True, 2, (2, 4)),
        ([1, 5, 4, 4, 9], True, -1, (5, None)),
    ],
)
def test_patience_holds_across_restarts(scores, maximize, patience, expected):
    assert best_epoch(dict(enumerate(scores, 1)), maximize, patience) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "no setting seed; did you mean seeds?"),
        ("samples", "NAME=VALUE"),
        ("samples=many", "cannot read samples"),
        ("samples=0", "samples must be from 1"),
        ("temperatures=nan", "temperatures must be"),
        ("seeds=1 1", "repeats"),
        ("seeds=1", "2 to 32 seeds"),
        ("searches=greedy", "choose from sampling, beam"),
        ("searches=beam", "figure 3"),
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
