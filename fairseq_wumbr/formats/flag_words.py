"""A flag and its value as the words of a command."""


def flag_words(flag: str, value: object) -> list[str]:
    """True stands for a switch. argparse would take a value that starts with a dash for a flag."""
    if value is True:
        return [flag]
    text = str(value)
    if text.startswith("-") and not (text == "-" or text[1:].isdecimal()):
        return [f"{flag}={text}"]
    return [flag, text]
