"""`wumbr report` on a small experiment that is written by hand."""

import json
import os
import random
import re
import shutil
import unicodedata
from html.parser import HTMLParser

import pytest
import sacrebleu
from harness import run
from sacrebleu.significance import PairedTest

from fairseq_wumbr.report.latex import _PRINTABLE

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
        "source": "source.txt",
        "reference": "reference.txt",
        "tokenised_reference": "mean.txt",
        "systems": {
            "plain": {
                "output": "plain.txt",
                "tokenised": "tokens.txt",
                "comparisons": 0,
                "seconds": 3,
            },
            "mean": {"output": "mean.txt", "pool": "pool.jsonl", "paper": {"bleu": 33.69}},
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

    def bleu(outputs, references):
        return sacrebleu.corpus_bleu(outputs, [references]).score

    tokenised = sacrebleu.corpus_bleu(texts["tokens"], [texts["mean"]], tokenize="none").score
    assert results["scores"]["tokenised_bleu"] == {"plain": pytest.approx(tokenised)}
    # `best` falls with the line's number, and `mean` rises.
    half = {name: curve[49] for name, curve in results["coverage"]["mean"].items()}
    assert half["best"] == pytest.approx(bleu(texts["mean"][:20], texts["reference"][:20]))
    assert half["mean"] == pytest.approx(bleu(texts["mean"][20:], texts["reference"][20:]))
    both = bleu(texts["mean"], texts["plain"]) + bleu(texts["plain"], texts["mean"])
    assert results["diversity"]["two"] == pytest.approx(100 - both / 2)


def test_tables_hold_the_numbers_the_costs_and_the_papers_figures(made):
    output, _ = made
    results = json.loads((output / "results.json").read_text())
    bleu, chrf = results["scores"]["bleu"], results["scores"]["chrf"]
    text = (output / "report.md").read_text(encoding="utf-8")
    assert "| System | BLEU | Paper's BLEU | Tokenised BLEU | chrF | Comparisons | Wall s |" in text
    assert f"| mean | {bleu['mean']:.2f} | 33.69 |  | {chrf['mean']:.2f} |  |  |" in text
    assert (
        f"| mixture | {bleu['mixture']:.2f} |  |  | {chrf['mixture']:.2f} | 1,600 | ≈12 |" in text
    )
    p_value = results["p_values"]["bleu"]["mean"]["mixture"]
    assert f"| mixture | mean | {bleu['mixture'] - bleu['mean']:+.2f} | {p_value:.3f} |" in text
    assert "There are no COMET scores" in text


def check_markup_is_text(page):
    assert sum(cell.endswith(MARKUP) for cell in page.cells) == 3
    assert not {"script", "i", "b", "strong", "code", "a"} & set(page.tags)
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
        (edit("{", ""), [], "is not valid JSON"),
        (edit('"version": 1', '"version": 2'), [], 'must have "version": 1'),
        (edit('"output"', '"out"'), [], "systems.plain.output is missing"),
        (edit("12.3", '"long"'), [], "systems.mixture.seconds must be a number"),
        (edit("12.3", "NaN"), [], "must be finite"),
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
    result = run("wumbr", "report", folder, "--neural", "none", *flags, check=False)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert message in result.stderr
    assert [path.read_text() for path in (folder / "report").iterdir()] == ["old"]


@pytest.mark.slow
def test_a_model_that_loads_gets_a_table_and_one_that_does_not_a_note(tmp_path):
    from sentence_transformers import SentenceTransformer

    model = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    texts = write_experiment(folder := tmp_path / "e", "")
    (tmp_path / "empty").mkdir()
    flags = ["--labse-model", model, "--comet-model", tmp_path / "empty", "--neural-sentences", 4]
    assert "no COMET scores" in report(folder, *flags).stderr

    encode = SentenceTransformer(model).encode
    a, b = (encode(texts[name][::10], normalize_embeddings=True) for name in ("source", "mean"))
    expected = 100 * float((a * b).sum(axis=1).mean())
    results = json.loads((folder / "report/results.json").read_text())
    assert results["scores"]["labse"]["mean"] == pytest.approx(expected, abs=0.01)
    text = (folder / "report/report.md").read_text(encoding="utf-8")
    assert f"| mean | {results['scores']['labse']['mean']:.2f} |\n" in text
    assert "There are no COMET scores: cannot load" in text
    assert "over 4 evenly spaced sentences" in text


@pytest.mark.slow
def test_latex_compiles_and_shows_markup_as_text(tmp_path):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs LaTeX: install texlive-latex-base, lmodern and poppler-utils")
    special = (
        f"{MARKUP} 中 ⁇ \x07 {unicodedata.normalize('NFD', 'ü')} {' '.join(sorted(_PRINTABLE))}"
    )
    write_experiment(folder := tmp_path / "e", special + " long" * 3000)
    report(folder)
    flags = ["-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape"]
    run("pdflatex", *flags, "report.tex", cwd=folder / "report", errors="replace")
    shown = run("pdftotext", "-raw", folder / "report/report.pdf", "-").stdout
    assert re.sub(r"\s", "", f"{MARKUP} [U+4E2D]") in re.sub(r"\s", "", shown)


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
