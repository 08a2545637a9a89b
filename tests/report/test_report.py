"""`wumbr report` on a small experiment that is written by hand."""

import json
import os
import random
import re
import shutil
import unicodedata
from html.parser import HTMLParser

import numpy as np
import pytest
import sacrebleu
from command_rig import wumbr
from harness import run
from sacrebleu.significance import PairedTest

from fairseq_wumbr.report.latex import PRINTABLE

MARKUP = (
    '</td></table><script>document.title="run"</script><img src=x onerror="document.title=1"> '
    r"&amp; a|b **c** `d` [e](f) $g$ ~~h~~ \input{none} 5% #1 _^ {x"
)
SIZE = 40


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_experiment(folder, special=MARKUP):
    """Three systems that get more and more words right. `special` ends each output of the best."""
    rng = random.Random(0)
    words = [f"w{number}" for number in range(30)]
    references = [rng.choices(words, k=12) for _ in range(SIZE)]
    texts = {"reference": [" ".join(line) for line in references]}
    texts["source"] = [line.upper() for line in texts["reference"]]
    for name, noise in (("plain", 0.3), ("mean", 0.27), ("mixture", 0.05)):
        lines = ([w if rng.random() > noise else "x" for w in line] for line in references)
        texts[name] = [" ".join(line) for line in lines]
    texts["mixture"] = [f"{line} {special}" for line in texts["mixture"]]
    texts["tokens"] = [line.replace("w1", "w1.") for line in texts["plain"]]
    folder.mkdir()
    for name, lines in texts.items():
        write_lines(folder / f"{name}.txt", lines)
    records = (
        {
            "id": index,
            "output": texts["mean"][index],
            "confidence": {"best": -index, "mean": index},
            "hypotheses": [
                {"text": texts[name][index], "member": member}
                for member, name in enumerate(("mean", "plain"))
            ],
        }
        for index in range(SIZE)
    )
    write_lines(folder / "pool.jsonl", map(json.dumps, records))
    series = "$a_{ <b>"
    manifest = {
        "version": 1,
        "title": "A <i>test</i> & 100%",
        "recipe": "Trained with a <b>recipe</b>.",
        "warnings": ["train/a: <b>not</b> learned_"],
        "hyperparameters": {"IVON": "--lr 0.15 --adam-betas (0.9,0.98)"},
        "captions": {"scaling": "Made by hand."},
        "source": "source.txt",
        "reference": "reference.txt",
        "tokenised_reference": "mean.txt",
        "systems": {
            "plain": {
                "output": "plain.txt",
                "tokenised": "tokens.txt",
                "paper": {"bleu": 33.69, "comet": 74.71},
                "comparisons": 0,
                "seconds": 3,
            },
            "mean": {"output": "mean.txt", "pool": "pool.jsonl"},
            "mixture": {
                "output": "mixture.txt",
                "comparisons": 1600 * SIZE,
                "seconds": 12.3,
                "prorated": True,
            },
        },
        "tables": [
            {
                "title": "Beam search",
                "plain": "plain",
                "caption": "The utility is <b>chrF</b>.",
                "rows": [
                    {"label": "[no] MBR", "system": "plain"},
                    {"label": "mean", "system": "mean", "example": True},
                    {"label": "mixture", "system": "mixture", "baseline": "mean", "example": True},
                ],
            }
        ],
        "greedy": {"two": "pool.jsonl"},
        "diversity": [{"panel": "A", "series": series, "system": "mean", "greedy": "two"}],
        "coverage": [{"panel": "B", "series": series, "system": "mean"}],
        "scaling": [
            {"panel": "C", "series": series, "system": name, "x": x}
            for x, name in enumerate(("mean", "mixture"), 1)
        ],
    }
    (folder / "experiment.json").write_text(json.dumps(manifest, indent=1))
    return texts


def markdown_of(folder):
    """The report, without the spaces that line up its columns."""
    return re.sub(" +", " ", (folder / "report.md").read_text(encoding="utf-8"))


def report(folder, *flags):
    return run("wumbr", "report", folder, *(flags or ("--neural", "none")))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "an experiment"
    texts = write_experiment(folder)
    report(folder)
    return folder / "report", texts


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.cells, self.sources = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]
        self.cells += [""] * (tag == "td")

    def handle_data(self, data):
        if self.tags[-1:] == ["td"]:
            self.cells[-1] += data.strip("\n")


def test_numbers_are_sacrebleus(made):
    output, texts = made
    results = json.loads((output / "results.json").read_text())
    references = [texts["reference"]]
    metrics = {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}
    for name, metric in metrics.items():
        systems = [(system, texts[system]) for system in ("plain", "mean", "mixture")]
        _, table = PairedTest(systems, {name: metric}, references, "bs", 1000)()
        tested = list(table.values())[1]
        assert list(results["scores"][name].values()) == pytest.approx([t.score for t in tested])
        p_values = list(results["p_values"][name]["plain"].values())
        assert p_values == pytest.approx([t.p_value for t in tested[1:]], abs=0.002)
        intervals = list(results["intervals"][name].values())
        assert intervals == pytest.approx([t.ci for t in tested], abs=1e-3)

    def bleu(outputs, references):
        return sacrebleu.corpus_bleu(outputs, [references]).score

    tokenised = sacrebleu.corpus_bleu(texts["tokens"], [texts["mean"]], tokenize="none").score
    assert results["scores"]["tokenised_bleu"] == {"plain": pytest.approx(tokenised)}
    authors = {"plain": pytest.approx(bleu(texts["tokens"], texts["mean"]))}
    assert results["scores"]["authors_bleu"] == authors != results["scores"]["tokenised_bleu"]
    # `best` falls with the line's number, and `mean` rises.
    half = {name: curve[49] for name, curve in results["coverage"]["mean"].items()}
    assert half["best"] == pytest.approx(bleu(texts["mean"][:20], texts["reference"][:20]))
    assert half["mean"] == pytest.approx(bleu(texts["mean"][20:], texts["reference"][20:]))
    both = bleu(texts["mean"], texts["plain"]) + bleu(texts["plain"], texts["mean"])
    assert results["diversity"]["two"] == pytest.approx(100 - both / 2)


def test_tables_hold_the_numbers_the_costs_and_the_papers_figures(made):
    output, _ = made
    results = json.loads((output / "results.json").read_text())
    bleu = results["scores"]["bleu"]
    text = markdown_of(output)
    # The paper's COMET is not shown, since there is none of ours for it to stand beside.
    header = "| System | BLEU | BLEU, authors' way | Paper's BLEU | Tokenised BLEU | chrF | Compar"
    assert header in text

    def cell(metric, system):
        return (
            f"{results['scores'][metric][system]:.2f} ± {results['intervals'][metric][system]:.2f}"
        )

    plain = text.replace("**", "")
    assert f"MBR | {cell('bleu', 'plain')} | {cell('authors_bleu', 'plain')} | 33.69 |" in plain
    assert f"| mean | {cell('bleu', 'mean')} | | | | {cell('chrf', 'mean')} | | |" in plain
    assert " | 1,600 | ≈12 |" in text
    winners = [
        cell(name, max(scores, key=scores.get)) for name, scores in results["scores"].items()
    ]
    assert sorted(re.findall(r"\*\*([\d. ±]+)\*\*", text)) == sorted(winners)
    latex = (output / "tables.tex").read_text(encoding="utf-8").replace(r"$\pm$", "±")
    assert sorted(re.findall(r"\\textbf{(.*?)}", latex)) == sorted(winners)
    p_value = results["p_values"]["bleu"]["mean"]["mixture"]
    low, high = results["difference_intervals"]["bleu"]["mean"]["mixture"]
    gain = rf"{bleu['mixture'] - bleu['mean']:+.2f} \[{low:+.2f}, {high:+.2f}\]"
    assert f"| mixture | mean | {gain} | {p_value:.3f} |" in text
    assert "There are no COMET scores" in text
    assert "## Warnings\n\ntrain/a: &lt;b&gt;not&lt;/b&gt; learned" in text
    assert "| IVON | --lr 0.15 --adam-betas (0.9,0.98) |" in text


def test_the_interval_of_a_difference_is_that_of_sacrebleu_on_resampled_text(made):
    output, texts = made
    metric, gains = sacrebleu.BLEU(references=[texts["reference"]]), []
    rows = {name: metric._extract_corpus_statistics(texts[name], None) for name in texts}
    for lines in np.random.default_rng(12345).choice(SIZE, (1000, SIZE)):
        mean, plain = (
            metric._aggregate_and_compute([rows[name][line] for line in lines]).score
            for name in ("mean", "plain")
        )
        gains.append(mean - plain)
    results = json.loads((output / "results.json").read_text())
    found = results["difference_intervals"]["bleu"]["plain"]["mean"]
    assert found == pytest.approx(np.percentile(gains, [2.5, 97.5]), abs=0.05)


def test_captions_claim_only_what_is_so(made, tmp_path):
    text = (made[0] / "report.md").read_text(encoding="utf-8")
    assert "The utility is &lt;b&gt;chrF" in text and "size of the pool. Made by hand." in text
    assert "Comparisons are the utility's" in text
    latex = (made[0] / "tables.tex").read_text(encoding="utf-8")
    *captions, _signatures = re.findall(r"\\caption{.*", latex)
    assert len(captions) > 5 and all("Trained with a" in caption for caption in captions)
    assert not re.search("as many comparisons|effective beam|Ancestral|uses the tokenizer", text)

    # The least that a file of version 1 holds.
    write_lines(
        tmp_path / "reference.txt", references := ["我们今天去公园散步。", "他喜欢喝绿茶。"]
    )
    write_lines(tmp_path / "a.txt", outputs := ["我们今天去公园跑步。", "他喜欢喝红茶。"])
    rows = [{"label": "a", "system": "a"}, {"label": "b", "system": "b", "baseline": "a"}]
    manifest = {"version": 1, "title": "T", "source": "a.txt", "reference": "reference.txt"}
    manifest["systems"] = {name: {"output": "a.txt", "comparisons": 8} for name in "ab"}
    manifest["tables"] = [{"title": "Two", "rows": rows}]

    manifest["systems"]["a"]["paper"] = {"bleu": 23.25}
    manifest["intervals"] = False  # a key of the last release

    def written():
        (tmp_path / "experiment.json").write_text(json.dumps(manifest))
        warnings = wumbr("report", tmp_path, "--neural", "none").warnings
        return warnings, markdown_of(tmp_path / "report")

    warnings, text = written()
    assert "23.25" not in text  # there are no tokens to score as the authors did
    assert "The baseline makes as many comparisons." in text and "Times" not in text
    assert not warnings and "BLEU uses the tokenizer zh." in text
    score = sacrebleu.corpus_bleu(outputs, [references], tokenize="zh").score
    assert text.count(f"| **{score:.2f} ±") == 2 and "bold" in text
    manifest["parts"] = ["table2"]
    assert re.findall("^## (Table .)", written()[1], re.MULTILINE) == ["Table 2"]


def check_markup_is_text(page):
    assert sum(cell.endswith(MARKUP) for cell in page.cells) == 3
    assert not {"script", "i", "b", "code", "a"} & set(page.tags)
    assert page.tags.count("strong") == 4  # the best scores
    assert page.tags.count("img") == 3


def test_markup_stays_text_in_html_and_markdown(made):
    import markdown

    page = Page((made[0] / "report.html").read_text(encoding="utf-8"))
    check_markup_is_text(page)
    assert all(source.startswith("data:image/svg+xml;") for source in page.sources)
    text = (made[0] / "report.md").read_text(encoding="utf-8")
    check_markup_is_text(Page(markdown.markdown(text, extensions=["tables"])))


def test_files_as_windows_saves_them_give_the_same_bytes(made, tmp_path):
    write_experiment(folder := tmp_path / "experiment")
    for path in folder.iterdir():
        text = path.read_text(encoding="utf-8").rstrip("\n").replace("\n", "\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    report(tmp_path)  # as a pipeline's work folder
    for path in made[0].iterdir():
        assert (tmp_path / "report" / path.name).read_bytes() == path.read_bytes()


def edit(old, new, name="experiment.json"):
    def change(folder):
        text = (folder / name).read_text(encoding="utf-8")
        assert old in text
        (folder / name).write_text(text.replace(old, new, 1), encoding="utf-8")

    return change


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda folder: (folder / "experiment.json").unlink(), [], "has no experiment.json"),
        (lambda folder: (folder / "mean.txt").unlink(), [], "mean.txt: No such file"),
        (edit(",", ""), [], "is not valid JSON"),
        (edit('"version": 1', '"version": 2'), [], 'must have "version": 1'),
        (edit('"version"', '"tokenize": "cn", "version"'), [], '"tokenize" must be one of'),
        (edit('"output"', '"out"'), [], "missing required field `output`"),
        (edit("12.3", '"long"'), [], "got `str` - at `$.systems[...].seconds`"),
        (edit("12.3", "-1"), [], ">= 0.0"),
        (edit('"baseline": "mean"', '"baseline": "x"'), [], "baseline x is not a row"),
        (edit('"system": "plain"', '"system": "x"'), [], '"systems" has no x'),
        (edit("\n", " ", "mean.txt"), [], "mean.txt has 39 "),
        (edit("w", "v", "mean.txt"), [], "has other outputs than mean"),
        (None, ["--neural", "bert"], "--neural takes"),
        (None, ["--neural-sentences", "5"], "--neural-sentences has no effect"),
        (None, ["--output", os.devnull], "cannot make"),
        (None, ["--output", ""], "the name of --output is empty"),
    ],
)
def test_mistakes_are_named_and_keep_the_old_report(tmp_path, change, flags, message):
    write_experiment(folder := tmp_path / "e")
    (folder / "report").mkdir()
    (folder / "report/report.md").write_text("old")
    if change:
        change(folder)
    error = wumbr("report", folder, "--neural", "none", *flags).error
    assert error.startswith("error: ") and message in error
    assert [path.read_text() for path in (folder / "report").iterdir()] == ["old"]


@pytest.mark.slow
def test_a_model_that_loads_gets_a_table_and_one_that_does_not_a_note(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    texts = write_experiment(folder := tmp_path / "e", "")
    edit('"version"', '"lowercase": true, "version"')(folder)  # the source is in upper case
    (tmp_path / "empty").mkdir()
    flags = ["--labse-model", model, "--comet-model", tmp_path / "empty", "--neural-sentences", 4]
    assert "no COMET scores" in report(folder, *flags).stderr

    encode = SentenceTransformer(model).encode
    a, b = (
        encode([line.lower() for line in texts[name][::10]], normalize_embeddings=True)
        for name in ("source", "mean")
    )
    expected = 100 * float((a * b).sum(axis=1).mean())
    results = json.loads((folder / "report/results.json").read_text())
    assert results["scores"]["labse"]["mean"] == pytest.approx(expected, abs=0.01)
    text = markdown_of(folder / "report")
    assert re.search(rf"\| mean \| \**{results['scores']['labse']['mean']:.2f} ± ", text)
    assert f"The embedding model is {model}, on 4 evenly" in text
    assert "There are no COMET scores: cannot load" in text
    assert "over 4 evenly spaced sentences" in text


def compiled(path):
    """The log, and the text of the PDF without its spaces."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs LaTeX: install texlive-latex-base, lmodern and poppler-utils")
    flags = ["-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape"]
    log = run("pdflatex", *flags, path.name, cwd=path.parent, errors="replace").stdout
    return log, re.sub(r"\s", "", run("pdftotext", "-raw", path.with_suffix(".pdf"), "-").stdout)


@pytest.mark.slow
def test_latex_compiles_and_shows_markup_as_text(tmp_path):
    special = (
        f"{MARKUP} 中 ⁇ \x07 {unicodedata.normalize('NFD', 'ü')} {' '.join(sorted(PRINTABLE))}"
    )
    write_experiment(folder := tmp_path / "e", special + " long" * 3000)
    report(folder)
    assert re.sub(r"\s", "", f"{MARKUP} [U+4E2D]") in compiled(folder / "report/report.tex")[1]

    # The whole body needs nothing of our preamble.
    text = (folder / "report/report.tex").read_text(encoding="utf-8")
    paper = folder / "report/paper.tex"
    body = text[text.index(r"\begin{document}") :]
    paper.write_text(rf"\documentclass{{article}}\usepackage{{graphicx}}{body}", encoding="utf-8")
    assert "[U+4E2D]" in compiled(paper)[1]


@pytest.mark.slow
def test_tables_fit_a_plain_article_with_no_package(tmp_path):
    write_experiment(folder := tmp_path / "e", '„ą“ "x" 中')
    edit('"[no] MBR"', '"long run, tok, no MBR, N = 20"')(folder)
    edit('"A <i>test</i> & 100%"', '"«Þ» 中文 & 100%"')(folder)
    report(folder)
    tables = (folder / "report/tables.tex").read_text(encoding="utf-8")
    paper = tmp_path / "paper.tex"
    paper.write_text(
        f"\\documentclass{{article}}\\begin{{document}}\n{tables}\\end{{document}}", "utf-8"
    )
    log, shown = compiled(paper)
    assert "Overfull" not in log and "too large" not in log
    results = json.loads((folder / "report/results.json").read_text())
    for scores in results["scores"].values():
        assert all(f"{score:.2f}±" in shown for score in scores.values())
    assert "1,600" in shown and "Table1:" in shown
    first, *others = tables.split(r"\end{table}")
    assert "scored their way" in first and "Times are" not in first
    (timed,) = (table for table in others if "Times are" in table)
    assert "scored their way" not in timed


@pytest.mark.slow
def test_markup_stays_text_in_a_browser(made, tmp_path):
    if not shutil.which("chromium"):
        pytest.skip("needs a browser: install chromium")
    # Without its content policy too, so that the escaping alone is on trial.
    text = (made[0] / "report.html").read_text(encoding="utf-8")
    bare, found = re.subn(r"<meta http-equiv[^>]*>", "", text)
    assert found == 1
    widths = "document.body.dataset.w = [...document.images].map(i => i.naturalWidth > 0)"
    (tmp_path / "bare.html").write_text(
        bare.replace("<body>", f'<body onload="{widths}">'), "utf-8"
    )

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    for path in (made[0] / "report.html", tmp_path / "bare.html"):
        dom = run("chromium", *flags, path.as_uri(), timeout=120).stdout
        check_markup_is_text(Page(dom))
        assert "<title>A &lt;i&gt;test&lt;/i&gt; &amp; 100%</title>" in dom
    assert 'data-w="true,true,true"' in dom
