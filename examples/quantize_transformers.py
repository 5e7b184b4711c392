"""Quantize a transformers model in one line, and let it answer a question."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cuquant.torch


def megabytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--format", default="nf4")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=20)
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device)
    dense = megabytes(model)

    cuquant.torch.quantize_model(model, args.format)

    print(f"{dense:.0f} MB -> {megabytes(model):.0f} MB")
    chat = [{"role": "user", "content": args.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    output = model.generate(**inputs.to(device), max_new_tokens=args.tokens, do_sample=False)
    print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
