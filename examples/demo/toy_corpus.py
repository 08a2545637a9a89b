"""A generated German-English corpus for machines without Multi30k.

It is ambiguous as real text is: a word has several translations, some more common than others,
and the place may open or close the sentence. No model can know which the reference took.
"""

import random
from pathlib import Path

# German -> its translations, the most common first.
SUBJECTS = {
    "Ein Mann": ("a man", "a guy", "one man"),
    "Eine Frau": ("a woman", "a lady"),
    "Ein Kind": ("a child", "a kid", "a little kid"),
    "Der Koch": ("the cook", "the chef"),
    "Die Ärztin": ("the doctor", "the physician"),
    "Ein Schüler": ("a student", "a pupil", "a schoolboy"),
    "Mein Nachbar": ("my neighbour",),
}
VERBS = {
    "sieht": ("sees", "is looking at", "spots"),
    "trägt": ("carries", "is carrying", "is holding"),
    "kauft": ("buys", "is buying", "purchases"),
    "sucht": ("is looking for", "searches for", "seeks"),
    "malt": ("paints", "is painting", "draws"),
    "verliert": ("loses",),
}
ADJECTIVES = {
    "kleine": ("small", "little", "tiny"),
    "große": ("big", "large", "huge"),
    "schöne": ("beautiful", "pretty", "lovely", "nice"),
    "rote": ("red",),
    "teure": ("costly", "pricey"),
}
OBJECTS = {
    "Tasche": ("bag", "handbag", "purse"),
    "Karte": ("map", "card", "ticket", "menu"),
    "Decke": ("blanket", "cover"),
    "Uhr": ("clock", "watch"),
    "Kiste": ("box", "crate", "chest"),
    "Blume": ("flower",),
}
PLACES = {
    "an der Bank": ("by the bench", "at the bank"),
    "im Laden": ("in the shop", "in the store", "at the store"),
    "am Schloss": ("at the castle", "near the palace"),
    "auf der Straße": ("on the street", "in the street", "on the road"),
    "im Park": ("in the park",),
}


def pair(rng: random.Random) -> tuple[str, str]:
    german, english = [], []
    for table in (SUBJECTS, VERBS, PLACES, ADJECTIVES, OBJECTS):
        german.append(rng.choice(list(table)))
        choices = table[german[-1]]
        english += rng.choices(choices, [1 / rank for rank in range(1, len(choices) + 1)])
    order = "{0} {1} a {3} {4} {2}." if rng.random() < 0.7 else "{2}, {0} {1} a {3} {4}."
    translation = order.format(*english)
    return "{} {} {} eine {} {}.".format(*german), translation[0].upper() + translation[1:]


def write(folder: Path, sizes: dict[str, int]) -> None:
    rng = random.Random(1)
    folder.mkdir(parents=True, exist_ok=True)
    for split, size in sizes.items():
        sides = zip(*(pair(rng) for _ in range(size)), strict=True)
        for language, lines in zip(("de", "en"), sides, strict=True):
            text = "".join(f"{line}\n" for line in lines)
            (folder / f"{split}.{language}").write_text(text, encoding="utf-8")
