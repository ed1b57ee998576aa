"""Numbers below a million, spelt in German and in English. German says the ones before the tens."""

import random
from pathlib import Path

from samestep.data.cache import Cache

_PAIRS = 3000
# fmt: off
_GERMAN = [
    "", "ein", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun", "zehn", "elf",
    "zwölf", "dreizehn", "vierzehn", "fünfzehn", "sechzehn", "siebzehn", "achtzehn", "neunzehn",
]
_ENGLISH = [
    "", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven",
    "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
]
_GERMAN_TENS = [
    "", "", "zwanzig", "dreißig", "vierzig", "fünfzig", "sechzig", "siebzig", "achtzig", "neunzig",
]
_ENGLISH_TENS = [
    "", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety",
]
# fmt: on


def german(number: int) -> str:
    """With spaces after the hundreds and thousands, where German has none."""
    for size, word in ((1000, " tausend"), (100, "hundert")):
        if number >= size:
            return f"{german(number // size)}{word} {german(number % size)}".strip()
    if number < 20:
        return _GERMAN[number]
    return "und".join(filter(None, [_GERMAN[number % 10], _GERMAN_TENS[number // 10]]))


def english(number: int) -> str:
    for size, word in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            return f"{english(number // size)} {word} {english(number % size)}".strip()
    if number < 20:
        return _ENGLISH[number]
    return "-".join(filter(None, [_ENGLISH_TENS[number // 10], _ENGLISH[number % 10]]))


def sample_file(cache: Cache) -> Path:
    draw = random.Random(0).random  # the one method whose draws are the same in every Python
    numbers = dict.fromkeys(int(10 ** (3 + int(4 * draw() ** 0.5)) * draw()) for _ in range(_PAIRS))
    rows = [f"{german(n)}{'s' * (n % 100 == 1)}\t{english(n)}\n" for n in numbers if n]
    return cache.sample({"numbers.tsv": "".join(["source\ttarget\n", *rows])}) / "numbers.tsv"
