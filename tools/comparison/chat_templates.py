"""Prepares small chats with each template in some directories, and judges the result by transformers.

The ids must be those of apply_chat_template. The mask must be that of the generation tags in the template's
copy NAME_training.jinja, as TRL has them, if that gives the same text. Otherwise it must cover what the
assistant says and nothing that others say, end with a marker, and begin where a prompt ends. A template's
markers are added to the tokenizer, so any will do. Needs transformers and jinja2.
"""

import argparse
import datetime
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerFast

Record = dict[str, Any]
Prepared = tuple[list[int], list[int]]

LEGEND = """\
The ids are right, and the mask
  tags     is that of the tags,
  near     differs from that of the tags but passes the other checks,
  ok       passes the other checks, and there are no tags.
The chat is refused, and
  fails    the template fails in transformers too,
  drops    in transformers the template leaves something out,
  unended  no added token ends a reply.
"""

# Lockstep's date for strftime_now.
NOW = datetime.datetime(2024, 7, 26)
CLOCK = re.compile(r"strftime_now\(['\"](.*?)['\"]\)")
MARKER = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|</?(?:s|think|seed:\w+|\w+_of_\w+|SPECIAL_\d+)>|\[/?[A-Z_]{4,}\]"
)
# Stands for a </think> that the template is not to see.
SHIELD = "</shield>"
# What is said is in words of this form, which no template has.
WORD = re.compile(r"[a-z]+Z\d")

PARAMETERS = {"cityZ1": {"type": "string", "description": "Where, é."}}
FUNCTION = {
    "name": "weatherZ1",
    "description": "Tells the weather.",
    "parameters": {"type": "object", "properties": PARAMETERS, "required": ["cityZ1"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]


def say(role: str, number: int, **more: Any) -> Record:
    return {"role": role, "content": f'{role}Z{number} says "é"\n  1 < 2.', **more}


def think(number: int) -> Record:
    return say("assistant", number, reasoning_content=f"reasonZ{number} first.")


def call(*numbers: int, **more: Any) -> Record:
    functions = [{"name": "weatherZ1", "arguments": {"cityZ1": f"placeZ{number}"}} for number in numbers]
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": function}
        for number, function in zip(numbers, functions, strict=True)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls, **more}


def result(number: int) -> Record:
    return say("tool", number, tool_call_id=f"call0000{number}", name="weatherZ1")


ASK = say("user", 1)
CHATS: dict[str, Record] = {
    "plain": {"messages": [ASK, say("assistant", 1), say("user", 2), say("assistant", 2)]},
    "system": {"messages": [say("system", 1), ASK, say("assistant", 1)]},
    "reasoning": {"messages": [ASK, think(1)]},
    "reasoning twice": {"messages": [ASK, think(1), say("user", 2), think(2)]},
    "no thinking": {
        "messages": [ASK, say("assistant", 1)],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "tools": {"messages": [ASK, say("assistant", 1)], "tools": TOOLS},
    "call": {"messages": [ASK, call(1), result(1), say("assistant", 1)], "tools": TOOLS},
    "two calls": {"messages": [ASK, call(1, 2), result(1), result(2), say("assistant", 1)], "tools": TOOLS},
    "call, reasoning": {
        "messages": [ASK, call(1, reasoning_content="reasonZ2 first."), result(1), think(1)],
        "tools": TOOLS,
    },
}


def forms_of(chat: Record) -> Iterator[list[Record]]:
    """The messages, and the forms of them that docs/chat-templates.md says a template may be given."""
    for place, as_text in itertools.product(("key", "other key", "content", "shielded"), (False, True)):
        messages = json.loads(json.dumps(chat["messages"]))
        for message in messages:
            if "reasoning_content" in message and place == "other key":
                message["reasoning"] = message["reasoning_content"]
            elif "reasoning_content" in message and place != "key":
                end = SHIELD if place == "shielded" and message is messages[-1] else "</think>"
                message["content"] = (
                    f"<think>\n{message.pop('reasoning_content')}\n{end}\n\n{message['content']}"
                )
            for each in message.get("tool_calls", []) if as_text else []:
                each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
        yield messages


def with_fixed_date(source: str) -> str:
    return CLOCK.sub(lambda found: repr(NOW.strftime(found[1])), source)


def words_in(value: object) -> set[str]:
    return set(WORD.findall(json.dumps(value).replace("\\n", " ")))


class Judge:
    def __init__(self, program: Path, tokenizer: Path, template: Path, scratch: Path) -> None:
        self.program, self.template, self.scratch = program, template, scratch
        self.source = template.read_text()
        family = re.sub(r"_v\d+$", "", template.stem)
        copies = [template.with_stem(f"{stem}_training") for stem in (template.stem, family)]
        self.copy = next((path.read_text() for path in copies if path.exists()), None)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer)
        self.tokenizer.add_tokens(sorted(set(MARKER.findall(self.source))), special_tokens=True)
        self.tokenizer.bos_token = self.tokenizer.bos_token or self.tokenizer.eos_token
        self.tokenizer.save_pretrained(scratch / "tokenizer")

    def prepare(self, chat: Record) -> Prepared | str:
        """The ids and the mask, or the message of a refusal."""
        (self.scratch / "chat.jsonl").write_text(json.dumps(chat) + "\n")
        options = ["--tokenizer", "tokenizer", "--chat-template", self.template.resolve(), "--output", "out"]
        command = [str(word) for word in (self.program.resolve(), "prepare", "chat.jsonl", *options)]
        done = subprocess.run(command, cwd=self.scratch, check=False, capture_output=True, text=True)
        if done.returncode == 2:
            return done.stderr.strip()
        done.check_returncode()
        mask = np.fromfile(self.scratch / "out.mask", np.uint8)
        width = (self.scratch / "out.bin").stat().st_size // mask.size
        return np.fromfile(self.scratch / "out.bin", f"<u{width}").tolist(), mask.tolist()

    def apply(self, source: str | None, chat: Record, messages: list[Record], **options: Any) -> Any:
        """What apply_chat_template gives, or None if the template fails."""
        variables = chat.get("chat_template_kwargs", {})
        template = with_fixed_date(source or "")
        try:
            return source and self.tokenizer.apply_chat_template(
                messages, tools=chat.get("tools"), chat_template=template, **variables, **options
            )
        except Exception:  # a template can raise any
            return None

    def judge_refusal(self, chat: Record, message: str) -> str:
        text = self.apply(self.source, chat, chat["messages"], tokenize=False)
        if text is None:
            return "fails"
        if "added tokens" in message:
            return "unended"
        needed = {word for word in words_in(chat) if "reasoning" in message or not word.startswith("reason")}
        if needed - words_in(text) or (chat.get("tools") and FUNCTION["description"] not in text):
            return "drops"
        return f"WRONG: {message}"

    def judge_mask(self, chat: Record, messages: list[Record], text: str, mask: list[int]) -> str:
        offsets = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
        pieces = [text[begin:end] for begin, end in offsets]
        is_tagged = self.apply(self.copy, chat, messages, tokenize=False) == text
        if is_tagged:
            tags = self.apply(self.copy, chat, messages, return_assistant_tokens_mask=True)["assistant_masks"]
            # The tags also take in the line end after the end-of-turn token, which no model generates.
            for at in reversed(range(len(tags))):
                if pieces[at].isspace() and not any(tags[at + 1 : at + 2]):
                    tags[at] = 0
            if tags == mask:
                return "tags"

        runs = [list(run) for mark, run in itertools.groupby(range(len(mask)), mask.__getitem__) if mark]
        spans = [text[offsets[run[0]][0] : offsets[run[-1]][1]] for run in runs]
        said = words_in([message for message in messages if message["role"] == "assistant"])
        holds = words_in(spans) == said & words_in(text)
        holds &= all(MARKER.fullmatch(pieces[run[-1]]) or run[-1] == len(mask) - 1 for run in runs)
        for count in (count for count, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = self.apply(
                self.source, chat, messages[:count], tokenize=False, add_generation_prompt=True
            )
            if prompt and text.startswith(prompt):
                first = next(at for at, (_, end) in enumerate(offsets) if end > len(prompt))
                holds &= mask[first - 1 : first + 1] == [0, 1]
        return ("near" if is_tagged else "ok") if holds else f"WRONG mask: {spans}"

    def judge(self, chat: Record) -> str:
        prepared = self.prepare(chat)
        if isinstance(prepared, str):
            return self.judge_refusal(chat, prepared)
        ids, mask = prepared
        for messages in forms_of(chat):
            text = (self.apply(self.source, chat, messages, tokenize=False) or "").replace(SHIELD, "</think>")
            if self.tokenizer.encode(text, add_special_tokens=False) == ids:
                return self.judge_mask(chat, messages, text, mask)
        return f"WRONG ids: {self.tokenizer.decode(ids)[-300:]!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path, nargs="+", help=".jinja files, or directories of them")
    parser.add_argument("--tokenizer", type=Path, required=True, help="a model's directory")
    parser.add_argument("--program", type=Path, default=Path("build/bin/lockstep"))
    arguments = parser.parse_args()
    listed = [sorted(path.glob("*.jinja")) if path.is_dir() else [path] for path in arguments.templates]

    print(LEGEND)
    print(f"| Template | {' | '.join(CHATS)} |\n|---|{'---|' * len(CHATS)}")
    counts: Counter[str] = Counter()
    for template in itertools.chain(*listed):
        if template.stem.endswith("_training"):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            judge = Judge(arguments.program, arguments.tokenizer, template, Path(scratch))
            verdicts = {name: judge.judge(chat) for name, chat in CHATS.items()}
        cells = [re.split("[ :]", verdict)[0] for verdict in verdicts.values()]
        counts.update(cells)
        print(f"| {template.stem} | {' | '.join(cells)} |", flush=True)
        for name, verdict in verdicts.items():
            if verdict.startswith("WRONG"):
                print(f"{template.stem}, {name}: {verdict}", file=sys.stderr)
    print("\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    sys.exit(1 if counts["WRONG"] else 0)
