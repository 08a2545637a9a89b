"""Accounts as one self-contained HTML page, on which the outputs can be corrected and saved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from fairseq_wumbr.explanation.account import (
    DOUBTFUL,
    UNSURE,
    Account,
    Totals,
    alternative_of,
    pieces,
)
from fairseq_wumbr.explanation.members import name_of, wins_table

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
  color: #1a1a1a; background: #fff; overflow-wrap: break-word }
article { border-top: 1px solid #ccc; padding: .8rem 0 }
h2 { font-size: .85rem; font-weight: 600; color: #555; margin: 0 }
p { margin: .25rem 0 }
.source, .note, summary { color: #555 }
.note, summary, table { font-size: .85rem }
.output { font-size: 1.15rem }
.doubtful { background: #ffc4b3; text-decoration: underline wavy #b02a00 }
.unsure { background: #fff0b3 }
textarea { width: 100%; box-sizing: border-box; font: inherit; padding: .3rem; resize: vertical;
  field-sizing: content; border: 1px solid #bbb; border-radius: 4px }
button { font: inherit; padding: .3rem .8rem; margin: .6rem 0 }
details { overflow-x: auto }
summary { cursor: pointer }
table { border-collapse: collapse; margin: .5rem 0 }
th, td { padding: .15rem .6rem; text-align: right; border-bottom: 1px solid #e5e5e5 }
th:first-child, td:first-child { text-align: start }
"""

_SCRIPT = """
let unsaved = false;
addEventListener("input", () => { unsaved = true; });
addEventListener("beforeunload", event => { if (unsaved) event.preventDefault(); });
document.querySelector("button").addEventListener("click", event => {
  const whole = "lines" in event.target.dataset;
  let lines = Array(whole ? Number(event.target.dataset.lines) : 0).fill("");
  for (const box of document.querySelectorAll("textarea"))
    lines[box.dataset.id] = box.value.replaceAll("\\n", " ");
  if (!whole)
    lines = Object.entries(lines).map(([id, text]) => id + "\\t" + text.replaceAll("\\t", " "));
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([lines.join("\\n") + "\\n"], {type: "text/plain"}));
  link.download = whole ? "edited.txt" : "edited.tsv";
  link.click();
  unsaved = false;
});
"""


@dataclass(frozen=True)
class Page:
    """`names` are the members'. `meaning` says what an account's confidence is.

    `lines` is the number of sources if the page has them all, and so can save a whole file.
    Otherwise it saves its own lines with their ids.
    """

    names: Sequence[str]
    meaning: str
    signature: str
    totals: Totals
    lines: int | None

    def parts(self, accounts: Sequence[Account]) -> Iterator[str]:
        """The page's text, with `accounts` in their order."""
        yield '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">\n'
        yield '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        yield f"<title>Translations to check</title>\n<style>{_STYLE}</style>\n"
        count = f"{len(accounts):,}"
        if len(accounts) < self.totals.sentences:
            count += f" of {self.totals.sentences:,}"
        yield f"<h1>Translations to check</h1>\n<p>{count} sentence(s), least confident "
        yield f'first. A word is <span class="doubtful">doubtful</span> if under {DOUBTFUL:.0%} of '
        yield 'the machine translations compared have it, and <span class="unsure">unsure</span> '
        yield f"under {UNSURE:.0%}."
        yield f'</p>\n<p class="note">{escape(self.signature)}</p>\n'
        if len(self.names) > 1:
            yield _table(wins_table(self.totals, self.names))
        if self.lines is not None:
            yield f'<button data-lines="{self.lines}">Save all lines, in source order</button>\n'
        else:
            yield "<button>Save these lines, with their ids</button>\n"
        yield from map(self._article, accounts)
        yield f"<script>{_SCRIPT}</script>\n"
        yield "</html>\n"

    def _article(self, account: Account) -> str:
        title = f"Line {account.id + 1} (id {account.id}) · {self.meaning} {account.confidence:.1f}"
        parts = [f"<h2>{escape(title)}{' · abstained' if account.abstained else ''}</h2>"]
        if account.source is not None:
            parts.append(f'<p class="source" dir="auto">{escape(account.source)}</p>')
        parts.append(f'<p class="output" dir="auto">{_marked(account)}</p>')
        if doubts := [f"{w.text} {w.confidence:.0%} {alternative_of(w)}" for w in account.doubts]:
            parts.append(f'<p class="note">{escape(" · ".join(doubts))}</p>')
        label = f'aria-label="Your version of line {account.id + 1}"'
        box = f'<textarea data-id="{account.id}" rows="2" dir="auto" {label}>'
        parts.append(f"{box}{escape(account.output)}</textarea>")
        parts.append(f"<details><summary>Why it won, of {account.distinct} candidates</summary>")
        parts.append(self._candidates(account))
        if len(account.support) > 1:
            rows = [[name_of(m, self.names), f"{v:.1f}"] for m, v in account.support.items()]
            parts.append(_table([["references of", "utility of the output"], *rows]))
        return f'<article id="id-{account.id}">\n' + "\n".join(parts) + "</details></article>\n"

    def _candidates(self, account: Account) -> str:
        features = list(account.candidates[0].contributions)
        rows = [["candidate", "total" if features else "utility", *features, "copies", "from"]]
        for each in account.candidates:
            parts = [f"{value:+.2f}" for value in each.contributions.values()]
            members = ", ".join(name_of(member, self.names) for member in each.members)
            rows.append([each.text, f"{each.score:.2f}", *parts, str(each.copies), members])
        return _table(rows)


def _marked(account: Account) -> str:
    parts = []
    for piece, word in pieces(account.output, account.words):
        if word is None or word.confidence >= UNSURE:
            parts.append(escape(piece))
        else:
            kind = "doubtful" if word.confidence < DOUBTFUL else "unsure"
            hint = escape(f"{word.confidence:.0%} {alternative_of(word)}")
            parts.append(f'<span class="{kind}" title="{hint}">{escape(piece)}</span>')
    return "".join(parts)


def _table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    lines = []
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
    return "<table>" + "\n".join(lines) + "</table>\n"
