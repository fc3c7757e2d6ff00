"""How well models draft on held-out prompts, and how close they stay to the model that they started from.

Usage: compare_drafters.py START MODEL... --data FILE... [--limit N] [--max-new-tokens N]
"""

from argparse import ArgumentParser
from pathlib import Path

import torch

from bitmtp import Engine
from bitmtp.data.cache import Examples
from bitmtp.data.examples import tokenize
from bitmtp.data.records import open_records
from bitmtp.data.settings import Columns, Corpus
from bitmtp.engine.modes import MODES
from bitmtp.engine.output import Generation
from bitmtp.reporting.formats import Table, to_markdown

FUSED = MODES["fused"].model_copy(update={"rows": 16, "backoff": False})
MAX_LENGTH = 1024


def tokens_a_pass(replies: list[Generation]) -> str:
    return f"{sum(reply.decoded for reply in replies) / max(sum(reply.passes for reply in replies), 1):.2f}"


def closeness(start: Engine, model: Engine, examples: Examples) -> list[str]:
    """KL from the starting model, agreement of top tokens, and loss, on the reference replies."""
    found = []
    for example in examples.table:
        ids, in_reply = torch.tensor(example["ids"]), torch.tensor(example["in_reply"][1:])
        theirs, ours = (engine.logits(ids[:-1].tolist())[in_reply].log_softmax(-1) for engine in (start, model))
        losses = -ours.gather(1, ids[1:][in_reply, None].to(ours.device))[:, 0]
        found.append(torch.stack([(theirs.exp() * (theirs - ours)).sum(1), theirs.argmax(1) == ours.argmax(1), losses]))
    divergence, agreement, loss = torch.cat(found, 1).mean(1).tolist()
    return [f"{divergence:.3f}", f"{agreement:.1%}", f"{loss:.3f}"]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("start")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    arguments = parser.parse_args()

    start, rows = Engine.from_pretrained(arguments.start), []
    corpora = [
        Corpus(path=p, name=None, split="test", columns=Columns(), limit=arguments.limit) for p in arguments.data
    ]
    examples = Examples.join([tokenize(open_records(corpus, seed=None), start.chat, MAX_LENGTH) for corpus in corpora])
    prompts = [example["ids"][: example["in_reply"].argmax()].tolist() for example in examples.table]
    for path in [arguments.start, *arguments.models]:
        model = Engine.from_pretrained(path)
        modes = ("spec", FUSED) if model.model.drafting else ("ar",)
        replies = [model.generate_many(prompts, mode, arguments.max_new_tokens) for mode in modes]
        spec, fused = replies[0], replies[-1]
        ended = [reply for reply in fused if reply.finish_reason == "stop"]  # the others mostly loop, and draft well
        speeds = [*map(tokens_a_pass, (spec, fused, ended)), f"{len(ended)}/{len(fused)}"]
        rows.append([Path(path).name, *speeds, *closeness(start, model, examples)])
    header = ["model", "spec", "fused", "fused, replies that end", "replies that end", "KL", "same top token", "loss"]
    print(to_markdown(Table(header, rows)))


if __name__ == "__main__":
    main()
