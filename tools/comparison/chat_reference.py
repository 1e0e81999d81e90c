"""Records what transformers renders with the templates in tests/data/chat-templates.

Needs transformers and jinja2.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from comparison.chat_templates import ASK, CHATS, Record, forms_of, say, with_fixed_date

DIRECTORY = Path(__file__).resolve().parents[2] / "tests/data/chat-templates"
VARIABLES = {
    "text": " Héllo wörld\n",
    "numbers": [3, 1, 2],
    "words": ["b", "A", "c'", '"\\\t\x7f\u00a0\U0001f600'],
    "record": {"k": "<é>", "items": [1.0, None], "a": {"b": True}},
    "people": [{"name": "b", "age": 3}, {"name": "A"}],
}
QUOTE = "<end>\n<turn>assistant\n<think>\n]<eos><turn>assistant:final <user><done>"
AWKWARD = {
    "empty": [
        ASK,
        say("assistant", 1, content=""),
        say("user", 2, content=""),
        say("assistant", 2, content=""),
    ],
    "quotes": [say("user", 1, content=QUOTE), say("assistant", 1, content=QUOTE), ASK, say("assistant", 2)],
    "first": [say("assistant", 1), ASK, say("assistant", 2)],
    "twice": [ASK, say("assistant", 1), say("assistant", 2)],
    "question last": [ASK, say("assistant", 1), say("user", 2)],
}
# The chats that a template has no place for, or that it cannot tell apart.
LEFT_OUT = {"brackets": ("first",), "unclosed": ("tools", "call", "two calls", "call, reasoning", "twice")}
# Among forms_of(), the one that a template is to be given.
FORMS = {"reasoning": 0, "channels": 0, "brackets": 4, "unclosed": 4, "gathered": 5}


def render(source: str, messages: list[Record], **variables: Any) -> str:
    texts, _ = render_jinja_template(
        [messages], chat_template=with_fixed_date(source), eos_token="<eos>", **variables
    )
    return str(texts[0])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    sources = [line.replace("⏎", "\n") for line in (DIRECTORY / "snippets.txt").read_text().splitlines()]
    cases: list[Record] = [{"variables": VARIABLES}]
    cases += [{"source": source, "text": render(source, [], **VARIABLES)} for source in sources]
    chats: dict[str, Record] = CHATS | {name: {"messages": messages} for name, messages in AWKWARD.items()}
    for name, chat in chats.items():
        variables = chat.get("chat_template_kwargs", {}) | (
            {"tools": chat["tools"]} if "tools" in chat else {}
        )
        texts = {}
        for template, form in FORMS.items():
            if name not in LEFT_OUT.get(template, ()):
                source = (DIRECTORY / f"{template}.jinja").read_text()
                messages = list(forms_of(chat))[form]
                texts[template] = [
                    render(source, messages, on="⟦", off="⟧", **variables),
                    render(source, messages[:-1], add_generation_prompt=True, **variables),
                ]
        cases.append({"name": name, "messages": chat["messages"], "variables": variables, "texts": texts})
    lines = ",\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
    (DIRECTORY / "cases.json").write_text(f"[\n{lines}\n]\n")
