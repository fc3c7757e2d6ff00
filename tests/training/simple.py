"""Training in its simplest form, as an oracle: Transformers' model, every example and every block run alone with
causal attention, weights rounded in each forward pass, and full logits."""

import torch
import torch.nn.functional as F
from torch.func import functional_call
from transformers import AutoModelForCausalLM

from bitmtp.quant.activations import round_to_int8
from bitmtp.quant.ternary import ternarize


def straight_through(values, rounded):
    return rounded.detach() + (values - values.detach())


class Simple:
    def __init__(self, start, latents, dtype=torch.float32):
        self.start, self.dtype, scheme = start, dtype, start.scheme
        self.latents = {name: latent.detach().clone().requires_grad_() for name, latent in latents.items()}
        self.device = next(iter(latents.values())).device
        self.model = AutoModelForCausalLM.from_config(start.architecture.family_config(), dtype=dtype)
        self.model.to(self.device)
        for name, module in self.model.named_modules():
            if scheme.int8_activations and isinstance(module, torch.nn.Linear) and scheme.covers(f"{name}.weight"):
                module.register_forward_pre_hook(lambda _, x: straight_through(x[0], round_to_int8(x[0])))

    def log_probabilities(self, ids):
        scheme = self.start.scheme
        weights = {
            name: (straight_through(x, ternarize(x, scheme).dense()) if scheme.covers(name) else x).to(self.dtype)
            for name, x in self.latents.items()
        }
        tokens = torch.tensor([ids], device=self.device)
        return functional_call(self.model, weights, tokens).logits[0].float().log_softmax(-1)

    def gradient(self, examples, objective, frozen=None):
        """`examples` are ids, the length of their prompt, and anchors."""
        total, count = 0, 0
        for ids, prompt, anchors in examples:
            ours, targets = self.log_probabilities(ids[:-1]), torch.tensor(ids[1:], device=self.device)
            text = F.one_hot(targets, ours.shape[1]).float()
            wanted = frozen.log_probabilities(ids[:-1]).detach().exp() if frozen else text
            losses = F.kl_div(ours, wanted, reduction="none").sum(1)
            total += (objective.hold or 1) * (losses[prompt - 1 :].sum() + losses[anchors].sum())
            count += len(ids) - prompt + len(anchors)
            for anchor in anchors:
                masks = min(self.start.block_size - 1, len(ids) - 2 - anchor)
                drafts = self.log_probabilities(ids[: anchor + 1] + [self.start.drafting.mask_token_id] * masks)
                reach = 1
                for row in range(anchor + 1, anchor + 1 + masks):
                    wanted = (ours[row].detach() * objective.sharpness).softmax(0) if objective.sharpness else text[row]
                    total += reach * F.kl_div(drafts[row], wanted, reduction="sum")
                    if objective.reach:
                        reach = reach * torch.minimum(drafts[row].detach().exp(), wanted).sum()
                count += masks
        return dict(zip(self.latents, torch.autograd.grad(total / count, list(self.latents.values())), strict=True))
