"""Small files in the formats of the five tasks' own."""

import json
from pathlib import Path

from tests.helpers import write_records

ADD = {
    "task_id": "Mbpp/9999",
    "prompt": 'def add(a, b):\n    """The sum."""\n',
    "entry_point": "add",
    "canonical_solution": "    return a + b\n",
    "base_input": [[1, 2]],
    "plus_input": [[-5, 5], [0.1, 0.2]],
    "atol": 0,
}
INSTRUCTIONS = {
    "instruction_id_list": ["punctuation:no_comma", "keywords:existence"],
    "kwargs": [{}, {"keywords": ["owl"]}],
}


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_tasks(folder="data"):
    folder = Path(folder)
    # NLTK's sentence splitter, with nothing learnt
    splitter = folder / "nltk_data/tokenizers/punkt_tab/english"
    splitter.mkdir(parents=True)
    for name in ("collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab"):
        (splitter / name).touch()
    for split in ("train", "test"):
        write_records(folder / f"gsm8k_{split}.jsonl", 6)
    halves = [{"problem": f"Halve {n}.", "solution": rf"It is $\boxed{{\frac{{{n}}}{{2}}}}$."} for n in (1, 3)]
    write_jsonl(folder / "math500.jsonl", halves)
    one_instruction = {key: values[:1] for key, values in INSTRUCTIONS.items()}
    write_jsonl(
        folder / "ifeval.jsonl",
        [{"key": 1, "prompt": "Name a bird.", **INSTRUCTIONS}, {"key": 2, "prompt": "No commas.", **one_instruction}],
    )
    for name in ("HumanEvalPlus-v0.1.10.jsonl", "MbppPlus-v0.2.0.jsonl"):
        write_jsonl(folder / name, [ADD, ADD | {"task_id": "Mbpp/9998"}])
    return folder
