"""The effective settings, in the one form that the program writes: input.ini, or a checkpoint's input."""

import re
from collections.abc import Sequence
from typing import TypeAlias

Settings: TypeAlias = dict[str, str]  # by section.key

# A value that follows from others is written as a comment.
SETTING = re.compile(r"(\w+) = (.*)|# (\w+) = (.*?)  # follows .*")


def parse_settings(text: str) -> Settings:
    settings = {}
    section = ""
    for line in text.split("\n"):
        if header := re.fullmatch(r"\[(\w+)\]", line):
            section = header[1]
        elif setting := SETTING.fullmatch(line):
            key, value = setting.group(1, 2) if setting[1] else setting.group(3, 4)
            settings[f"{section}.{key}"] = value[1:-1].replace('""', '"') if value.startswith('"') else value
    return settings


def all_keys(each: Sequence[Settings]) -> list[str]:
    return list(dict.fromkeys(key for settings in each for key in settings))


def differing_keys(each: Sequence[Settings]) -> list[str]:
    """Among those that have settings at all. Two runs always have their own directories."""
    known = [settings for settings in each if settings]
    return [key for key in all_keys(known) if key != "run.dir" and len({one.get(key) for one in known}) > 1]
