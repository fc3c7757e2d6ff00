"""Prompts for a drafter, framed as the tasks frame theirs. Whatever resembles a test item is dropped.

Usage: drafter_prompts.py DATA_DIR OUT.jsonl
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from real_text_data import ROLES, instruction, likeness_to_tests, training_sets

GSM8K_EXAMPLES = 2
# The training sets hold no general chat, so some is put together from these.
FORMS = (
    "an essay", "a short story", "a poem", "a blog post", "an email to a colleague", "a song", "a product description",
    "a news article", "a speech", "a dialogue", "a list of tips", "a summary", "a cover letter", "an advertisement",
    "a review", "a joke", "a travel plan", "a report", "an outline", "a social media post", "a proposal", "a riddle",
)  # fmt: skip
TOPICS = (
    "gardening", "the Roman Empire", "remote work", "a lost dog", "electric cars", "learning the piano", "volcanoes",
    "a family bakery", "saving money", "the deep sea", "Portugal", "running a marathon", "a school play", "coffee",
    "public libraries", "artificial intelligence", "a job interview", "bees", "the French Revolution", "sleep", "chess",
    "a new phone", "recycling", "friendship", "space travel", "a wedding", "healthy eating", "the stock market", "jazz",
    "moving house", "vaccines", "a haunted castle", "basketball", "the printing press", "camping", "online privacy",
    "a birthday party", "climate change", "starting a business", "Kenya", "photography", "parenting", "winter", "film",
)  # fmt: skip
MANNERS = (
    "", "", "Keep it brief.", "Give it a title.", "Use bullet points.", "Make it funny.", "Be formal.",
    "Divide it into sections.", "It is for children.", "Go into detail.", "End with a question.", "Use plain words.",
)  # fmt: skip


def conversations(data: Path) -> Iterator[list[str]]:
    """The user's and the assistant's turns, up to the last prompt."""
    rng, resembles_a_test, in_a_block = random.Random(0), likeness_to_tests(data), instruction("mbpp_plus")
    for name, _, turns in training_sets(data):
        kept = [turn for turn in turns if not resembles_a_test(turn)]
        for prompt, _ in kept:
            examples = rng.sample(kept, GSM8K_EXAMPLES) if name == "GSM8K" else []
            yield [*(text for turn in examples for text in turn), prompt]
            if name == "GPTeacher" and "\n" not in prompt:
                yield [f'{in_a_block}\n\n```python\n"""\n{prompt}\n"""\n```']
    for form in FORMS:
        for topic in TOPICS:
            for manner in rng.sample(MANNERS, 3):
                prompt = (
                    f"{rng.choice(['Write', 'Please write', 'Can you write', 'I need'])} {form} about {topic}. {manner}"
                )
                if not resembles_a_test((prompt, "")):
                    yield [prompt.strip()]


def main(data: Path, out: Path) -> None:
    chats = [
        [{"role": ROLES[index % 2], "content": text} for index, text in enumerate(turns)]
        for turns in conversations(data)
    ]
    random.Random(0).shuffle(chats)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    print(f"{len(chats):,} prompts")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
