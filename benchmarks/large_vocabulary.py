"""Writes a vocabulary as large as Cochrane's, to measure memory and speed with. Its concepts are made up.

python benchmarks/large_vocabulary.py DATA_FOLDER OUT.jsonl

They are MeSH's names, and then those names each joined to a word of another. Every concept has one synonym.
"""

import random
import sys
from pathlib import Path

from pico_ray.formats.readers import read_concepts
from pico_ray.runtime.files import write_json_lines

SIZE = 366_772

if __name__ == "__main__":
    choose = random.Random(0)
    mesh = [concept.name for concept in read_concepts(f"{sys.argv[1]}/mesh/vocabulary.jsonl.gz")]
    words = [word for name in mesh for word in name.split() if word.isalpha()]
    names = dict.fromkeys(mesh)
    while len(names) < SIZE:
        names[f"{choose.choice(words)} {choose.choice(mesh)}"] = None
    rows = (
        {"id": f"C{n}", "name": name, "synonyms": [f"{name} {choose.choice(words)}"]} for n, name in enumerate(names)
    )
    write_json_lines(Path(sys.argv[2]), rows)
