"""A few LoRA steps over frozen NF4 weights: teach a model one sentence."""

import argparse

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import cuquant.torch

TEXT = "The lighthouse on Varn Island is kept by a retired cellist named Odile, who paints it green every spring."


class LoRA(nn.Module):
    """A frozen layer, and a low-rank branch beside it that starts at zero."""

    def __init__(self, base, rank=8):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, device=base.weight.device)
        self.up = nn.Linear(rank, base.out_features, bias=False, device=base.weight.device)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x.float())).to(x.dtype)


def add_adapters(model, names=("q_proj", "v_proj")):
    """Freezes the model, and returns the new parameters."""
    model.requires_grad_(False)
    for module in list(model.modules()):
        for name in names:
            if hasattr(module, name):
                setattr(module, name, LoRA(getattr(module, name)))
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--format", default="nf4")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt").input_ids.to(device)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    cuquant.torch.quantize_model(model, args.format)

    optimizer = torch.optim.AdamW(add_adapters(model), lr=2e-3)
    for step in range(args.steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
