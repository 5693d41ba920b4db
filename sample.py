"""Generate text from a run.

python sample.py RUN --start "ROMEO." --temperature 0.8
python sample.py RUN --order 7,6,5,4,3,2,1,0
"""

import argparse
from collections.abc import Iterator

import torch

import checkpoint
import cli
import hardware
import programs
from cli import InputError
from model import GPT


@torch.no_grad()
def generate(
    model: GPT, prompt: list[int], count: int, order: list[int] | None, temperature: float, top_k: int = 0
) -> Iterator[int]:
    """Temperature 0 is greedy, and top_k 0 keeps the whole vocabulary."""
    tokens = list(prompt)
    for _ in range(count):
        context = torch.tensor([tokens[-model.config.block_size :]], device=model.wte.weight.device)
        logits = model(context, order=order)[0][0, -1].cpu().double()
        best, ids = logits.topk(min(top_k or len(logits), len(logits)))
        choice = int(torch.multinomial(((best - best[0]) / temperature).softmax(0), 1)) if temperature else 0
        tokens.append(int(ids[choice]))
        yield tokens[-1]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", metavar="RUN", help="a run's folder, or a checkpoint")
    parser.add_argument("--start", default="\n", help="the prompt")
    parser.add_argument("--max_new_tokens", type=int, default=300)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--top_k", type=int, default=0, help="draw from the K likeliest tokens (default: all)")
    parser.add_argument("--order", help="block indices, such as 0,1,1,5 (default: the run's own)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)
    for name in "max_new_tokens", "temperature", "top_k", "seed":
        if not 0 <= getattr(args, name) < 2**63:
            raise InputError(f"--{name} must be 0 or more, and below 2^63")

    run = checkpoint.load_run(args.run, hardware.pick_device(args.device))
    order = run.order if args.order is None else programs.parse(args.order, run.cfg.n_layer)
    torch.manual_seed(args.seed)
    prompt = run.tokenizer.encode(args.start or "\n").tolist()
    new = generate(run.model, prompt, args.max_new_tokens, order, args.temperature, args.top_k)
    print(args.start + run.tokenizer.decode(new))


if __name__ == "__main__":
    cli.run(main)
