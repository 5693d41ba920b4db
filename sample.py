"""Generate text from a run.

python sample.py [RUN] --start "ROMEO." --temperature 0.8     # by default the newest run
python sample.py RUN --start FILE:prompt.txt --num_samples 5 --top_p 0.9 --stop '\\n\\n'
python sample.py RUN --order 7,6,5,4,3,2,1,0
"""

import argparse
import codecs
import contextlib
import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import checkpoint
import cli
import hardware
import programs
from cli import InputError
from model import GPT

_HEALED = 4  # the most tokens at a prompt's end that may be chosen again
_LONGEST_LOOP = 64  # tokens


def generate(
    model: GPT,
    prompt: list[int],
    count: int,
    order: list[int] | None,
    temperature: float,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Iterator[int]:
    """Temperature 0 is greedy, and top_k 0 keeps the whole vocabulary."""
    tokens, next_logits = list(prompt), _predictor(model, order, break_loops=temperature > 0)
    for _ in range(count):
        tokens.append(_choose(next_logits(tokens), temperature, top_k, top_p))
        yield tokens[-1]


def _choose(logits: Tensor, temperature: float, top_k: int, top_p: float) -> int:
    if not temperature:
        return int(logits.argmax())
    best, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probs = ((best - best[0]) / temperature).softmax(0)
    if top_p < 1:
        probs[probs.cumsum(0) - probs >= top_p] = 0  # the likelier ones already make up top_p
    return int(ids[torch.multinomial(probs, 1)])


def stream(
    run: checkpoint.Run,
    prompt: str = "",
    max_new_tokens: int = 300,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 1.0,
    stop: str = "",
) -> Iterator[str]:
    """What follows the prompt, in whole characters as they come, and up to the first `stop`."""
    if not (min(max_new_tokens, top_k) >= 0 and 0 <= temperature < torch.inf and 0 < top_p <= 1):
        raise InputError("max_new_tokens, temperature and top_k must be 0 or more, and top_p above 0 and at most 1")
    if max_new_tokens == 0:
        return
    tokens, overhang = _heal(run, prompt, temperature, top_k, top_p)
    new = generate(run.model, tokens, max_new_tokens - bool(overhang), run.order, temperature, top_k, top_p)
    decoder, held = codecs.getincrementaldecoder("utf-8")(errors="ignore"), ""
    for piece in itertools.chain([overhang], map(run.tokenizer.encoding.decode_single_token_bytes, new)):
        held += decoder.decode(piece)
        if stop and stop in held:
            held = held.partition(stop)[0]
            break
        while held and not stop.startswith(held):  # what may be the start of `stop` has to wait
            yield held[0]
            held = held[1:]
    yield held


def _heal(run: checkpoint.Run, prompt: str, temperature: float, top_k: int, top_p: float) -> tuple[list[int], bytes]:
    """The prompt's tokens with the last chosen again, and the bytes by which that one runs past the prompt.

    "tell me the " ends in a lone space, where training has only seen the likes of " truth". So every token
    that could cover the prompt's end competes, with the probability of the whole text that it would make.
    """
    encoding = run.tokenizer.encoding
    tokens, line_end = run.tokenizer.encode(prompt).tolist(), run.tokenizer.encode("\n").tolist()
    if prompt in ("", "\n"):
        return line_end, b""
    if len(tokens) <= _HEALED:  # even the first token needs one before it
        tokens = line_end + tokens
    spellings = encoding.decode_tokens_bytes(range(run.tokenizer.vocab_size))
    next_logits, kept = _predictor(run.model, run.order), 0.0
    endings, scores = [], []
    for cut in range(max(1, len(tokens) - _HEALED), len(tokens)):
        log_probs, rest = next_logits(tokens[:cut]).log_softmax(0), encoding.decode_bytes(tokens[cut:])
        for token, spelling in enumerate(spellings):
            if spelling.startswith(rest):
                endings.append(([*tokens[:cut], token], spelling.removeprefix(rest)))
                scores.append(kept + float(log_probs[token]))
        kept += float(log_probs[tokens[cut]])
    return endings[_choose(torch.tensor(scores, dtype=torch.float64), temperature, top_k, top_p)]


def _predictor(model: GPT, order: list[int] | None, break_loops: bool = False) -> Callable[[list[int]], Tensor]:
    """From tokens to the next one's logits, by a copy of the model that skips what it need not compute."""
    model = copy.deepcopy(model)
    if model.wte.weight.device.type == "mps":  # it keeps a graph for each shape, and the context grows at every step
        model.cpu()
    vars(model).update(predict=functools.partial(model.predict, last=1))
    if model.config.window:
        for i, block in enumerate(model.blocks):
            passes = 1 if order is None else order.count(i)
            vars(block).update(forward=_Reuse(block.forward, model.config.window + 1, passes))

    @torch.no_grad()
    def next_logits(tokens: list[int]) -> Tensor:
        context = torch.tensor([tokens[-model.config.block_size :]], device=model.wte.weight.device)
        with _without_votes(model, context, _looping(tokens) if break_loops else []):
            return model(context, order=order)[0][0, -1].cpu().double()

    return next_logits


def _looping(tokens: list[int]) -> list[int]:
    """The tokens that would go on with a word or phrase that has just come twice running."""
    lengths = range(1, min(_LONGEST_LOOP, len(tokens) // 2) + 1)
    return [tokens[-n] for n in lengths if tokens[-n:] == tokens[-2 * n : -n]]


def _without_votes(model: GPT, context: Tensor, tokens: list[int]) -> contextlib.AbstractContextManager:
    """Keep the pointer from voting for these tokens. It feeds on its own output: each repeat is a vote for the next."""
    if model.pointer is None or not tokens:
        return contextlib.nullcontext()
    silenced = torch.isin(context, context.new_tensor(tokens))
    return model.pointer.register_forward_hook(lambda _, args, votes: votes.masked_fill(silenced, 0))


class _Reuse:
    """A block's forward, for one that looks only `reach` tokens back: most of its output is the last call's."""

    def __init__(self, forward: Callable[..., Tensor], reach: int, passes: int) -> None:
        self.forward, self.reach = forward, reach
        self.calls: deque[tuple[Tensor, Tensor]] = deque(maxlen=passes)  # input and output; the oldest is a token ago
        self.sound: bool | None = None  # checked once, since an edited block may look further

    def __call__(self, *args: Tensor, **more: Tensor) -> Tensor:
        if more or len(args) != 2:  # the block has been edited to take more
            return self.forward(*args, **more)
        x, rope = args
        y = self.patched(x, rope, *self.calls[0]) if self.calls and self.sound is not False else None
        if y is not None and self.sound is None:
            whole = self.forward(x, rope)
            self.sound = bool((y - whole).abs().max() <= 1e-4 * whole.abs().max())
        if y is None or not self.sound:
            y = self.forward(x, rope)
        self.calls.append((x, y))
        return y

    def patched(self, x: Tensor, rope: Tensor, old_x: Tensor, old_y: Tensor) -> Tensor | None:
        """Compute only the new last position, and the first few, which change when a full context slides."""
        T = x.size(1)
        slid = old_x.size(1) - (T - 1)
        if slid < 0:
            return None
        changed = (old_x[0, slid:] != x[0, :-1]).any(dim=-1).nonzero()
        stale = int(changed[-1]) + 1 if len(changed) else 0
        if stale or slid:
            stale += self.reach
        if stale + self.reach + 1 >= T:
            return None
        ends = torch.cat([x[:, :stale], x[:, -(self.reach + 1) :]], dim=1)
        y = self.forward(ends, rope[:, : ends.size(1)])
        return torch.cat([y[:, :stale], old_y[:, slid + stale :], y[:, -1:]], dim=1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", metavar="RUN", nargs="?", help="a run's folder, or a checkpoint (default: the newest)")
    parser.add_argument("--out_dir", help="the same, as nanoGPT names it")
    parser.add_argument("--start", default="\n", help="the prompt, or FILE:path for a UTF-8 file that holds it")
    parser.add_argument("--num_samples", type=int, default=1)
    parser.add_argument("--max_new_tokens", type=int, default=300)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--top_k", type=int, default=0, help="draw from the K likeliest tokens (default: all)")
    parser.add_argument("--top_p", type=float, default=1.0, help="or from the likeliest that make up this probability")
    parser.add_argument("--stop", default="", help=r"end a sample just before this text; \n is a line end")
    parser.add_argument("--order", help="block indices, such as 0,1,1,5 (default: the run's own)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)
    if args.num_samples < 1 or not 0 <= args.seed < 2**63:
        raise InputError("--num_samples must be at least 1, and --seed 0 or more and below 2^63")
    prompt = args.start
    if prompt.startswith("FILE:"):
        path = Path(prompt.removeprefix("FILE:")).expanduser()
        try:
            prompt = path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read the prompt ({error}); give the path of a UTF-8 file after FILE:") from error

    hardware.keep_freed_memory()
    run = checkpoint.load_run(args.run or args.out_dir or checkpoint._newest(), hardware.pick_device(args.device))
    if args.order is not None:
        run.order = programs.parse(args.order, run.cfg.n_layer)
    torch.manual_seed(args.seed)
    options = args.max_new_tokens, args.temperature, args.top_k, args.top_p, args.stop.replace(r"\n", "\n")
    for number in range(args.num_samples):
        shown = prompt if number == 0 else f"---------------\n{prompt}"
        for text in stream(run, prompt, *options):
            print(shown + text, end="", flush=True)
            shown = ""
        print(shown)


if __name__ == "__main__":
    cli.run(main)
