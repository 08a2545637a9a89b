"""Metrics see whole words in any script, and none of a model's own tokens."""

import json

import numpy as np
import pytest
import sacrebleu
from command_rig import read_records, write, wumbr
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics import TER

from fairseq_wumbr import Hypothesis, Pool, Reranker, Settings, rerank
from fairseq_wumbr.core.cleaning import Cleaner
from fairseq_wumbr.core.scripts import Script, script_of_dictionary

# In each list the first line is unrelated, and wins if no words are found.
LISTS = {
    "zh": [
        "船因天气晚点。",
        "有雾时渡轮会晚些出发。",
        "有雾时渡轮会推迟出发。",
        "有雾时渡轮晚些出发。",
    ],
    "ja-mecab": [
        "猫が寝ている。",
        "明日は駅で友達に会います。",
        "明日は駅で友人に会います。",
        "明日は駅で友達に会う。",
    ],
    "ko-mecab": [
        "고양이가잔다",
        "내일역에서친구를만납니다",
        "내일역에서동생을만납니다",
        "내일역에서친구를만난다",
    ],
    "char": ["แมวนอนอยู่", "รถไฟกลางคืนจอดที่นี่", "รถไฟกลางคืนหยุดที่นี่", "รถไฟจอดที่นี่"],
    "char, Tibetan": ["ཞི་མི་ཉལ།", "ང་སློབ་གྲྭར་འགྲོ་གི་ཡིན།", "ང་ཁྲོམ་ལ་འགྲོ་གི་ཡིན།", "ང་སློབ་གྲྭར་འགྲོ།"],
}
WORDS = [
    "The boat is late.",
    "The ferry leaves later.",
    "The ferry leaves late.",
    "A ferry leaves later.",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def expected_bleu(texts, tokenizer):
    metric = sacrebleu.BLEU(tokenize=tokenizer, effective_order=True)
    return [np.mean([metric.sentence_score(c, [r]).score for r in texts]) for c in texts]


def evaluated(*args):
    result = json.loads("".join(wumbr("evaluate", *args, "--json").lines))
    scores = {name: each["score"] for name, each in result["systems"][0]["scores"].items()}
    return scores, result["signatures"]


@pytest.mark.parametrize("name", LISTS)
def test_the_script_chooses_the_tokenizer(name):
    texts, tokenizer = LISTS[name], name.partition(",")[0]
    expected = expected_bleu(texts, tokenizer)
    assert np.argmax(expected) != 0
    # The first source has no such letters, and is compared as the rest are.
    result = wumbr("rerank", write("text", ["2031"] * 4 + texts * 2), "-n", 4, "--output", "pool")
    assert result.lines[1] == texts[np.argmax(expected)] and not result.warnings
    for record in read_records("pool"):
        assert f"|tok:{tokenizer}|" in record["signature"]
    assert [each["utility"] for each in record["hypotheses"]] == pytest.approx(expected)
    assert rerank(texts).utilities == pytest.approx(expected)

    scores, signatures = evaluated(write("out", texts[1:3]), "-r", write("ref", texts[2:]))
    bleu = sacrebleu.BLEU(tokenize=tokenizer)
    assert scores["bleu"] == pytest.approx(bleu.corpus_score(texts[1:3], [texts[2:]]).score)
    assert signatures["bleu"] == str(bleu.get_signature())


@pytest.mark.parametrize(
    ("texts", "flags"),
    [
        (LISTS["zh"], ["--tokenize", "13a"]),
        (["有 雾 时 渡轮 会 晚些 出发 。", "渡轮 会 推迟 出发 。"], []),
        (["We met in 北京 today.", "We met in Beijing."], []),
    ],
)
def test_a_named_tokenizer_and_spaced_text_keep_13a(texts, flags):
    assert "|tok:13a|" in wumbr("rerank", write("text", texts), "-n", 2, *flags).stderr


def test_a_reranker_keeps_the_tokenizer_that_its_pools_needed():
    def pool(texts):
        return [Pool(0, list(map(Hypothesis, texts)))]

    reranker, quoted = Reranker(Settings()), ["a “b” c", "a b c", "a “b” d"]
    for texts, tokenizer in ((quoted, "13a"), (LISTS["zh"], "zh"), (quoted, "zh")):
        assert reranker.decide(pool(texts))[0].utilities == pytest.approx(
            expected_bleu(texts, tokenizer)
        )


def test_a_job_whose_script_changes_late_stops():
    lines = [f"line {i}" for i in range(2000)] + LISTS["zh"][1:3] * 400
    assert "give --tokenize zh" in wumbr("rerank", write("text", lines), "-n", 2, "--force").error


@pytest.mark.parametrize("name", ["zh", "ja-mecab"])
def test_ter_and_wer_split_as_sacrebleus_asian_support_does(name):
    texts, ter = LISTS[name], TER(normalized=True, asian_support=True)
    files = write("out", texts[1:3]), "-r", write("ref", texts[2:])
    scores, signatures = evaluated(*files, "--metrics", "ter,wer")
    assert scores["ter"] == pytest.approx(ter.corpus_score(texts[1:3], [texts[2:]]).score)
    assert scores["ter"] <= scores["wer"] < 50 and signatures["ter"] == str(ter.get_signature())
    assert evaluated(*files, "--metrics", "ter", "--tokenize", "none")[0]["ter"] == 100
    rates = [[ter.sentence_score(c, [r]).score for r in texts] for c in texts]
    expected = np.maximum(0, 100 - np.array(rates)).mean(axis=1)
    assert rerank(texts, utility="ter").utilities == pytest.approx(expected)
    assert "|asian:yes|" in wumbr("rerank", write("text", texts), "-n", 4, "--utility=wer").stderr


def test_ter_splits_the_scripts_that_sacrebleu_does_not_into_letters():
    output, reference = LISTS["char"][1:3]
    expected = TER().corpus_score([" ".join(output)], [[" ".join(reference)]]).score
    scores, _ = evaluated(write("out", [output]), "-r", write("ref", [reference]), "--metrics=ter")
    assert scores["ter"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("symbols", "script"),
    [
        ("▁the ▁a s 北京", Script.SPACED),
        ("▁ 的 我们 是 了 在 ▁OK", Script.CHINESE),
        ("の に は 日本 東京 を", Script.JAPANESE),
        ("▁the ▁a 的 我们", None),
    ],
)
def test_the_script_of_a_dictionary(symbols, script):
    counts = [1 if symbol == "北京" else 100 for symbol in symbols.split()]
    assert script_of_dictionary(symbols.split(), counts) == script


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: "▁" + t.replace(" ", " ▁").replace("er", "e r").replace("y", " <0x79>"),
        lambda t: t.replace("er", "e@@ r").replace("oa", "o@@ a"),
        lambda t: t.replace("er", "e ##r").replace("oa", "o ##a"),
        lambda t: t.replace(" ", " Ġ").replace("er", "e r"),
        lambda t: f"<pad> {t}</s> <pad> <pad>",
        lambda t: f"</s> deu_Latn {t}</s>",
        lambda t: f"{t}</s> de_DE",
        lambda t: f"__de__ {t}",
        lambda t: f"<|im_start|>assistant {t}<|im_end|>",
        lambda t: f"<think>Is it the boat? {t * 2}</think> {t}",
        lambda t: f"Is it the boat?</think><answer>{t}</answer>",
        lambda t: f"[INST] Translate this. [/INST] {t}</s>",
        lambda t: f"<|begin_of_thought|>Hm.<|end_of_thought|>{t}<|endoftext|>And more.",
        lambda t: t.replace("er", "e￭ r").replace(".", " ￭."),
        lambda t: t.replace(" ", "</w> ").replace("er", "e r") + "</w>",
        lambda t: f"\x1b[32m{t}\x1b[0m",
    ],
)
def test_marks_and_tokens_are_taken_out(spoil):
    spoiled, expected = list(map(spoil, WORDS)), expected_bleu(WORDS, "13a")
    for flags in ([], ["--remove-bpe"]):
        result = wumbr("rerank", write("text", spoiled), "-n", 4, "--output", "pool", *flags)
        assert result.lines == [WORDS[np.argmax(expected)]] and not result.warnings
        assert [each["text"] for each in read_records("pool")[0]["hypotheses"]] == WORDS
    decision = rerank(spoiled)
    assert (decision.output, decision.utilities) == (result.lines[0], pytest.approx(expected))
    assert evaluated("text", "-r", write("ref", WORDS))[0]["bleu"] == pytest.approx(100)

    assert rerank(spoiled, clean=False).output in spoiled
    assert wumbr("rerank", "text", "-n", 4, "--format=text", "--print=hypotheses").lines == spoiled


def test_a_stored_decision_on_pieces_is_printed_in_words():
    entries = [{"text": "▁a ▁c at"}, {"text": "▁a ▁d og"}]
    write("pool", [{"id": 0, "output": "▁a ▁d og", "hypotheses": entries}])
    assert wumbr("rerank", "pool").lines == ["a dog"]


def test_reasoning_that_was_cut_off_is_no_answer():
    assert rerank(["<think>Let me see", "<think>Hm.</think> Yes."]).pool.hypotheses[0].text == ""


def test_marks_that_begin_late_in_a_file_are_taken_out_too():
    pieces = [text.replace("er", "e@@ r") for text in WORDS]
    lines = wumbr("rerank", write("text", WORDS * 200 + pieces * 100), "-n", 4).lines
    assert set(lines) == {WORDS[1]}


def test_segmented_references_beside_raw_outputs():
    texts = LISTS["zh"]
    expected = sacrebleu.BLEU(tokenize="zh").corpus_score(texts[1:3], [texts[2:]]).score
    scores, _ = evaluated(write("out", texts[1:3]), "-r", write("ref", map(" ".join, texts[2:])))
    assert scores["bleu"] == pytest.approx(expected)


def test_a_log_whose_subwords_were_joined_twice_is_read_from_its_other_lines():
    lines = [f"H-0\t-1\t{text}\nD-0\t-1\t{text.replace(' ', '')}" for text in WORDS]
    assert wumbr("rerank", write("log", lines), "--print", "hypotheses").lines == WORDS
    segmented = write("log", ["H-0\t-1\t渡轮 晚点", "D-0\t-1\t渡轮晚点"])
    assert wumbr("rerank", segmented).lines == ["渡轮晚点"]


@given(st.lists(st.text(st.sampled_from("ab <>[]/@#_|é猫.")), max_size=4))
def test_text_without_marks_stays_as_it_is(texts):
    texts = [text for text in texts if "@@" not in text and "##" not in text and "<|" not in text]
    texts = [text for text in texts if "__" not in text and ">>" not in text]
    hypotheses = list(map(Hypothesis, texts))
    assert Cleaner.for_lines(texts).clean(hypotheses) is hypotheses


def test_control_characters_do_not_reach_a_terminal():
    write("text", ["a \x1b]0;x\x07 \u202eb", "a b"])
    shown = wumbr("explain", "text", "-n", 2, "--id", 0).stdout
    error = wumbr("rerank", "no\x1b[2J\u202efile").error
    for text in (shown, error):
        assert "\\x1b" in text and "\\u202e" in text and not {"\x1b", "\u202e"} & set(text)


def test_wmt22_chinese_is_scored_as_sacrebleu_scores_it(data_dir):
    folder = data_dir / "wmt22" / "en-zh"
    (output,), (reference,) = folder.glob("*.Online-W.zh"), folder.glob("*.ref.A.zh")
    outputs, references = (path.read_text("utf-8").split("\n")[:-1] for path in (output, reference))
    expected = sacrebleu.BLEU(trg_lang="zh").corpus_score(outputs, [references]).score
    assert evaluated(output, "-r", reference)[0]["bleu"] == pytest.approx(expected)
