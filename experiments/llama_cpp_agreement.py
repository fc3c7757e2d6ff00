"""How often llama.cpp and the engine pick the same top token on GSM8K's test set.

Usage: llama_cpp_agreement.py MODEL_FOLDER GGUF_FILE GSM8K_TEST_FILE. Needs `pip install llama-cpp-python`.
"""

import sys

import torch
from datasets import Dataset
from llama_cpp import Llama

from bitmtp import Engine
from bitmtp.models.messages import read_conversation

RECORDS = 200


def main(folder: str, gguf_file: str, test_file: str) -> None:
    engine, theirs = Engine.from_pretrained(folder), Llama(gguf_file, n_ctx=1024, logits_all=True, verbose=False)
    unrounded = Engine.from_pretrained(folder, int8_activations=False)
    agreed = {"llama.cpp": 0, "the engine without int8 activations": 0}
    tokens = 0
    for record in Dataset.from_json(test_file).take(RECORDS):
        question = {"role": "user", "content": f"Question: {record['question']}\nAnswer:"}
        conversation = read_conversation([question, {"role": "assistant", "content": record["answer"]}])
        [reply] = engine.chat.encode_replies(conversation)
        ids = reply.prompt_ids + reply.ids
        theirs.reset()
        theirs.eval(ids)
        ours = engine.logits(ids).argmax(-1).cpu()
        for name, logits in zip(agreed, (torch.tensor(theirs.scores[: len(ids)]), unrounded.logits(ids)), strict=True):
            agreed[name] += int((logits.argmax(-1).cpu() == ours).sum())
        tokens += len(ids)
    for name, count in agreed.items():
        print(f"{name}: {count / tokens:.1%} of {tokens:,} positions")


if __name__ == "__main__":
    main(*sys.argv[1:])
