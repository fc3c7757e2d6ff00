"""The paper's decoding rules, stated plainly: no cache, no batch, the whole sequence for each pass.

`predict(tokens)` gives the top token and its probability after each position.
"""


def decode(predict, prompt, mode, block_size, mask, new_tokens, threshold=0.9, min_run=None):
    """The new tokens, and how many passes made them."""
    tokens, passes, goal = list(prompt), 0, len(prompt) + new_tokens
    while len(tokens) < goal:
        masks = 0 if mode == "ar" else block_size - 1
        drafts, confidences = zip(*predict(tokens + [mask] * masks)[len(tokens) - 1 :], strict=True)
        passes += 1
        run = 1
        while run < len(drafts) and confidences[run] > threshold:
            run += 1
        if mode in ("ar", "conf") or (mode == "hybrid" and run >= min_run):
            tokens += drafts[:run]
        elif len(tokens) + 1 == goal:  # the first draft is the ordinary next token, and needs no check
            tokens.append(drafts[0])
        else:
            verdicts = [token for token, _ in predict(tokens + list(drafts))[len(tokens) - 1 :]]
            passes += 1
            matches = 0
            while matches < len(drafts) and drafts[matches] == verdicts[matches]:
                matches += 1
            tokens += [*drafts[:matches], verdicts[matches]]
    return tokens[len(prompt) : goal], passes
