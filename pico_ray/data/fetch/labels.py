"""From the free text that trials register to labels that several trials share."""

import re
import unicodedata
from collections import Counter, defaultdict

FEWEST_TRIALS = 3

_UNIT = r"(?:minute|min|hour|hr|day|week|month|year|visit|cycle)s?"
_NUMBER = r"(?:\d+(?:\.\d+)?|one|two|three|four|six|twelve)"
_TIME = (
    rf"(?:{_NUMBER}(?:(?:,|-| to| and| or|, and) ?{_NUMBER})*[ -]?{_UNIT}|{_UNIT} ?\d+|baseline|end of|follow-? ?up)\b"
)
_PEOPLE = r"(?:participants?|patients?|subjects?|children|women|infants)"

# Each aspect's patterns are deleted from a name, in order.
_ASIDE = r"(?<!\w)[(\[](?:[^()\[\]]|\([^()]*\))*[)\]]|®"
_NOISE = {
    "population": [],
    "intervention": [
        r"^(?:active |placebo )?(?:comparator|experimental|drug|device|arm \w+|group \w+) ?: ?",
        r"\b\d[\d.,/]* ?(?:%|(?:mg|mcg|μg|ug|g|ml|iu|units?)\b)(?:/\w+)*",
        r"\b(?:(?:once|twice) (?:daily|weekly|a day)|(?:low|medium|high)[ -]dose|qd|bid|tid)\b",
        r"(?<=\w) +(?:oral )?(?:tablets?|capsules?|group|arm) *$",
    ],
    "outcome": [
        # What comes before the measure: "Part A: mean change from baseline to week 12 in the number of patients with"
        r"^(?:(?:part|phase|cohort|stage) \w+|(?:primary|secondary)(?: \w+){0,2}"
        r"|efficacy|safety|pk|pharmacokinetics?) ?: ?",
        r"^to (?:assess|compare|determine|evaluate|measure) ",
        r"^(?:(?:the|mean|median|average|absolute|relative|percent|percentage|%) )*(?:changes?|differences?)"
        rf"(?: from .*?| at .*?| between .*?)? (?:in|of(?! treatment| study)|on) |^changes? from {_TIME}",
        rf"^(?:the )?(?:number|percentage|percent|proportion)(?: and percentage)? of {_PEOPLE}"
        r"(?: (?:who|that))?(?: (?:with|are|were|ha(?:d|ve|ving)|(?:achiev|experienc|report)(?:e|ed|ing)?))? ",
        r"^(?:the )?(?:(?:incidence|number|frequency|occurrence|severity)(?:,| and|, and)? )+of ",
        r"^(?:the )?(?:assessment|evaluation|measurement|comparison) of ",
        r"^(?:(?:the|an?|any|at least one|mean|median|average) )+",
        rf"^(?!\w+[ -]min){_TIME}",  # Minutes name a test, as in the 6-minute walk.
        # What follows it: when, how and in whom it is measured.
        rf" (?:at|after|from|to|by|over|during|within|through|up to|until|on|in|for) (?:the )?(?:first )?{_TIME}.*",
        r",? (?:(?:as )?(?:measured|assessed|determined|evaluated|defined) (?:by|with|using|as|on|per|at)|using"
        r"|according to|based on|expressed as|including|compared (?:to|with))\b.*",
        r" (?:of|for) [a-z]{1,5}[ -]?\d{3,}\b.*",  # A drug's code name.
        rf" (?:in|among) (?:the |all )?{_PEOPLE}\b.*",
        r"(?<=\w) +(?:total )?(?:scores?|levels?|changes?)\W*$",
    ],
}
_PATTERNS = {aspect: [re.compile(pattern) for pattern in (_ASIDE, *noise)] for aspect, noise in _NOISE.items()}


def shared_labels(aspect: str, trials: list[list[str]]) -> list[list[str]]:
    """For each trial's registered names, the labels that enough trials have, each in its commonest spelling."""
    keyed = [{_key(label): label for name in names for label in clean(aspect, name)} for names in trials]
    spellings: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for labels in keyed:
        for key, label in labels.items():
            spellings[key][label] += 1
    kept = {key: used.most_common(1)[0][0] for key, used in spellings.items() if used.total() >= FEWEST_TRIALS}
    return [[kept[key] for key in labels if key in kept] for labels in keyed]


def clean(aspect: str, name: str) -> list[str]:
    """The labels in one registered name: lower-case, and without asides, doses, time points or boilerplate."""
    name = unicodedata.normalize("NFKC", name.replace("™", "")).lower()
    for pattern in _PATTERNS[aspect]:
        name = pattern.sub("", " ".join(name.split()))
    parts = [name]
    if aspect == "intervention":
        # "Placebo matching budesonide" is no budesonide.
        parts = ["placebo" if "placebo" in part else part for part in re.split(r" \+ | plus ", name)]
    return [label for part in parts if re.search(r"[^\W\d]", label := " ".join(part.split()).strip(" .,:;-/"))]


def _key(label: str) -> tuple[str, ...]:
    """The same for spellings that differ in punctuation, plurals or word order, as "diabetes, type 2" does."""
    words = re.findall(r"\w+\+?|[<>≤≥]", label.replace("'s ", " "))
    return tuple(sorted(re.sub(r"(?<=\w\w[^sui])s$", "", word) for word in words if word not in ("of", "the")))
