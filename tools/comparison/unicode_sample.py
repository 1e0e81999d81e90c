"""Seeded text that mixes scripts with all that a pre-tokenizer or a normaliser treats specially."""

import random
import unicodedata

PHRASES = (
    "The ranks agree, and they'll say so: it's 12,345.678 steps, we've 9 left. I'M SURE, HE'D'VE",
    "Größe déjà naïve Ångström e\u0301te\u0301 A\u030a \u212b "
    "q\u0323\u0307 q\u0307\u0323 =\u0338 Vie\u0323\u0302t",
    "Πόσοι κόμβοι; Сколько узлов? כמה צמתים كم عدد العقد ١٢٣٤٥",
    "कितने नोड \u0958 १२३४ กี่โหนด எத்தனை რამდენი ስንት",
    "計算ノードは何台ですか。节点数量、三千 몇 개 \u1112\u1161\u11ab \uf900 か\u3099",
    "🙂 👩\u200d🔬 🇳🇴 ½ ² Ⅷ 𝟗𝟗 € → <|endoftext|> <|im_end|> <|eot_id|> "
    "<|end <think> <think>> caf\u00e9s cafe\u0301s",
    "for (i=0;i<n;++i){x[i]*=2;} a_b http://a.b/c?d=1 ... !!! -- 's 'S '\u017f 're 'Ll 'r '' \u2019s",
)
WORDS = tuple(word for phrase in PHRASES for word in phrase.split(" "))
GAPS = (" ",) * 8 + (
    "",
    "",
    "  ",
    "   ",
    "\n",
    "\n\n",
    " \n ",
    "\r\n",
    "\t",
    "\u00a0",
    "\u3000",
    "\x85",
    "\x1c",
)


def mixed_text(generator: random.Random, words: int) -> str:
    return "".join(generator.choice(generator.choice((WORDS, GAPS))) for _ in range(2 * words))


def every_character(generator: random.Random) -> list[str]:
    """Documents that hold each character that Python knows as assigned, between various neighbours."""
    characters = (chr(code) for code in range(1, 0x110000))
    assigned = [letter for letter in characters if unicodedata.category(letter) not in ("Cn", "Cs", "Co")]
    neighbours = ("", "", " ", "a", "1", ".", "\n", "'s", "\u0301")
    return [
        "".join(letter + generator.choice(neighbours) for letter in assigned[start : start + 256])
        for start in range(0, len(assigned), 256)
    ]
