"""The forward pass of a frozen model's drafter, which borrows the model's embedding and head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bitmtp.engine.state import Block, Proposal
from bitmtp.engine.transformer import ResidualStream, Transformer
from bitmtp.kernels import reference
from bitmtp.kernels.operands import Activations, Cache, Lookup, Rows, Sampler, Selector
from bitmtp.models.architecture import FINAL_NORM, layer_tensor
from bitmtp.models.drafter import CANDIDATES, Drafter
from bitmtp.quant.packing import PackedMatrix, slabs
from bitmtp.quant.shortlist import Shortlist


class DraftModel:
    def __init__(self, drafter: Drafter, model: Transformer) -> None:
        self.config, self.model, self.kernels = drafter.config, model, model.kernels
        weights: dict = {name: w.float() if isinstance(w, Tensor) else w for name, w in drafter.weights(model.device)}
        kv = [weights[layer_tensor(i, f"self_attn.{x}_proj")] for i in range(self.config.layers) for x in "kv"]
        _, self.context_kv = model.prepare_linear(None, PackedMatrix.stack(kv), True)  # all layers' in one matmul
        self.layers = model.load_layers(weights, self.config.layers, int8=True)
        self.qk_gains = torch.stack([layer.qk_gains for layer in self.layers if layer.qk_gains is not None])
        context = weights["context_norm.weight"], weights["context_proj.weight"]
        self.before_context, self.context = model.prepare_linear(*context, True)
        _, self.input = model.prepare_linear(None, weights["input_proj.weight"], True)
        self.before_head, self.gate = model.prepare_linear(weights[FINAL_NORM], weights["selector_proj.weight"], True)
        # Drafts need no exact logits, so a dense head is read as int8.
        self.head = model.shortlist or (Shortlist.of(model.head) if isinstance(model.head, Tensor) else model.head)
        self.start_vectors = (weights["places.weight"][:, None] + weights["matches.weight"]).flatten(0, 1)

        tokens = torch.arange(model.config.vocab_size, device=model.device)
        parts = [tokens[rows] for rows in slabs(model.embedding.shape)]
        mean = torch.stack([reference.embed(model.embedding, part).sum(0) for part in parts]).sum(0) / len(tokens)
        self.centres = torch.stack([mean, mean, torch.zeros_like(mean)])  # of the newest token, a hint and a context
        projections = torch.cat([weights["previous.weight"], weights["candidate.weight"]])
        normed = (reference.side_by_side([reference.embed(model.embedding, part)], mean) for part in parts)
        tables = torch.cat([(part @ projections.T).to(model.dtype) for part in normed]).chunk(2, 1)
        self.selector = Selector(tables[0].contiguous(), tables[1].contiguous(), weights["copy.weight"])

    def read(self, taps: Sequence[Tensor], head_input: Activations, rows: Rows, cache: Cache, prefill: bool) -> Tensor:
        """Caches keys and values for rows that the model has run. Returns their context vectors, as int8 codes."""
        ops = self.kernels
        sums = ops.linear(ops.norm_concat([*taps, head_input.values], None), self.context, prefill)
        context = ops.add_residual(sums[0], sums[1:] if len(sums) > 1 else None, self.before_context)
        kv, eps = ops.linear(context, self.context_kv, prefill), self.model.config.rms_norm_eps
        ops.store_kv(kv, self.qk_gains, eps, cache.angles, rows, self._own(cache).layers)
        return context.values

    def propose(
        self, block: Block, hints: Tensor, matched: Tensor, contexts: Tensor, rows: Rows, cache: Cache,
        noise: Sampler | None,
    ) -> Proposal:  # fmt: skip
        """With `noise`, candidates are ranked as sampling will rank them at their positions."""
        ops, model = self.kernels, self.model
        hidden = ops.embed(self.start_vectors, block.start_ids)
        tokens = Lookup(model.embedding, block.newest), Lookup(model.embedding, hints)
        inputs = ops.norm_concat([*tokens, Lookup(contexts, block.batch_slots)], self.centres)
        start = ResidualStream(hidden, ops.linear(inputs, self.input, False))
        hidden, update, _ = model.run_layers(self.layers, "silu", start, rows, self._own(cache), prefill=False)
        x = ops.add_residual(hidden, update, self.before_head)
        gates, logits = ops.linear(x, self.gate, False), model.project(x, self.head)
        ops.raise_hints(logits, gates, self.selector, hints, matched)
        scores = ops.perturb(logits, rows.positions, noise) if noise else logits
        candidates, confidence = ops.top_tokens(scores, CANDIDATES)
        return Proposal(*ops.rescore_candidates(candidates, confidence, gates, self.selector, block.newest))

    def _own(self, cache: Cache) -> Cache:
        return cache._replace(layers=cache.layers[len(self.model.layers) :])
