"""Generate text from a run.

python sample.py [RUN] --start "ROMEO." --temperature 0.8     # by default the newest run
python sample.py RUN --start FILE:prompt.txt --num_samples 5 --top_p 0.9 --stop '\\n\\n'
python sample.py RUN --order 7,6,5,4,3,2,1,0
"""

import codecs
import contextlib
import copy
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import system  # isort: skip (first, since it says how to install any missing package)
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hardware
from dataset import Tokenizer
from model import GPT
from programs import Order
from system import InputError

Predictor = Callable[[list[int]], Tensor]  # from the tokens so far to the logits of the next one
_ROUNDING = 1e-3  # by which a logit may differ when it is computed in other shapes


def predictor(model: GPT, order: Order, longest: int) -> Predictor:
    """For one sample of at most `longest` tokens. It keeps keys and values, unless an edit rules that out."""
    length = min(longest, model.config.block_size)

    @functools.cache
    def checked_cache() -> KeyValueCache:
        """Try the shortcut at the sample's full length, since an edit may act only over long distances."""
        # Many different tokens, and then a phrase over and over, for an edit that copies from the context.
        tokens = [i % (model.config.vocab_size if i < length // 2 else 3) for i in range(length)]
        cache = KeyValueCache(model, order)
        plain = cache.read(tokens)
        cache.length -= 2  # so that the last two tokens are read again, one at a time
        if not torch.cat([cache.read(tokens[:-1]), cache.read(tokens)]).allclose(plain[-2:], rtol=0, atol=_ROUNDING):
            raise RuntimeError("the cache changes the logits")
        cache.length = 0
        return cache

    # Once the window slides, every position loses a token of its context, so nothing can be kept.
    return with_shortcut(model, order, lambda tokens: checked_cache().read(tokens)[-1], length)


def with_shortcut(model: GPT, order: Order, shortcut: Predictor, most_tokens: float) -> Predictor:
    """Predict by the shortcut up to that many tokens, or until it first raises an error, and then by a plain pass."""

    def predict(tokens: list[int]) -> Tensor:
        nonlocal most_tokens
        if len(tokens) <= most_tokens:
            with contextlib.suppress(Exception):
                return shortcut(tokens)
            most_tokens = 0
        return model(model.as_tensor([tokens[-model.config.block_size :]]), order=order)[0][0, -1]

    return predict


class SamePath:
    """What was kept of earlier tokens is valid only while every token runs the same parts of the blocks, in the same
    order. Early exit or routing may change that at any token, and then this raises an error."""

    def __init__(self, model: GPT) -> None:
        self.paths: list[list[nn.Module]] = []  # of the first pass, and of the one in progress
        for block in model.blocks:
            for part in block.children():
                part.register_forward_pre_hook(self.note)

    def note(self, part: nn.Module, args: tuple) -> None:
        if args[0].size(1) != self.length:
            raise RuntimeError("only some of the tokens run this part of a block")
        self.paths[-1].append(part)

    def checked(self, one_pass: Callable, tokens: Tensor, **options: Any) -> Any:
        self.paths, self.length = [*self.paths[:1], []], tokens.size(1)
        output = one_pass(tokens, **options)
        if self.paths[-1] != self.paths[0]:
            raise RuntimeError("this token took another path through the blocks")
        return output


class KeyValueCache:
    """Runs only the new token through the model, by keeping the keys and values at each place in the order."""

    def __init__(self, model: GPT, order: Order) -> None:
        self.model = copy.deepcopy(model)  # since another thread may be using the original
        self.order, self.rope, self.length = order, model.rope, 0  # tokens that have been read
        self.kept: dict[int, Tensor] = {}  # each (2, 1, heads, T, head size)
        self.same_path = SamePath(self.model)
        block: Any
        for block in self.model.blocks:
            block.attn.attend = functools.partial(self.attend, block.attn.attend)

    @torch.inference_mode()
    def read(self, tokens: list[int]) -> Tensor:
        """The logits of the tokens that are new. The first call reads any number of them, and a later one reads one."""
        self.places, self.model.rope = itertools.count(), self.rope[:, self.length :]
        new = self.model.as_tensor([tokens[self.length :]])
        logits, _ = self.same_path.checked(self.model, new, order=self.order)
        self.length = len(tokens)
        return logits[0]

    def attend(self, plain: Callable, q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
        new = torch.stack([k, v])
        # The first text is the longest, so its tensor has room for any later one.
        kept = self.kept.setdefault(next(self.places), new)[..., : self.length + k.size(2), :]
        kept[..., self.length :, :] = new
        return F.scaled_dot_product_attention(q, *kept) if self.length else plain(q, k, v, p)


def choose(logits: Tensor, temperature: float, top_k: int, top_p: float, rng: torch.Generator | None) -> int:
    """Temperature 0 is greedy, and top_k 0 keeps the whole vocabulary."""
    if not temperature:
        return int(logits.argmax())
    best, ids = logits.topk(min(top_k or len(logits), len(logits)))
    probs = ((best - best[0]) / temperature).softmax(0)
    if top_p < 1:
        probs[probs.cumsum(0) - probs >= top_p] = 0  # the likelier ones already make up top_p
    return int(ids[torch.multinomial(probs, 1, generator=rng)])


def _decode(raw: bytes) -> tuple[str, bytes]:
    """The whole characters, and the bytes of an unfinished last one. Anything else raises UnicodeError."""
    text, used = codecs.utf_8_decode(raw)
    if b"\xed\xa0" <= raw[used:] < b"\xee":  # the start of a surrogate, which no further byte can mend
        raise UnicodeError
    return text, raw[used:]


def stream(
    make_predictor: Callable[[int], Predictor],
    tokenizer: Tokenizer,
    opening: int,
    prompt: str,
    max_new_tokens: int = 300,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 1.0,
    stop: str = "",
    seed: int | None = None,
) -> Iterator[str]:
    """What follows the prompt, in whole characters as they come, up to the first `stop`.

    `opening` is the token before an empty prompt. With no seed, the random numbers come from torch's own generator.
    """
    if not (min(max_new_tokens, top_k) >= 0 and 0 <= temperature < torch.inf and 0 < top_p <= 1):
        raise InputError("max_new_tokens, temperature and top_k must be 0 or more, and top_p above 0 and at most 1")
    rng = None if seed is None else torch.Generator().manual_seed(seed)

    @functools.cache
    def ruled_out(begins_with: bytes, unfinished: bytes) -> Tensor:
        """The tokens that cannot come next. A model may well predict bytes that make no character, and so no text."""
        mask = []
        for token in tokenizer.by_id:
            try:
                _decode(unfinished + token.removeprefix(begins_with))
                mask.append(not token.startswith(begins_with))
            except UnicodeError:
                mask.append(True)
        return torch.tensor(mask)

    # "tell me the " ends in a lone space, where training has only seen the likes of " truth". So the prompt's last
    # token is chosen again, from among all that begin with it.
    tokens = [] if prompt == "\n" else tokenizer.encode(prompt).tolist()
    prompt_end = tokenizer.by_id[tokens.pop()] if tokens else b""
    tokens = tokens or [opening]
    predict = make_predictor(len(tokens) + max_new_tokens)
    unfinished, held = b"", ""
    while max_new_tokens:
        logits = predict(tokens).cpu().double().masked_fill(ruled_out(prompt_end, unfinished), -torch.inf)
        tokens.append(choose(logits, temperature, top_k, top_p, rng))
        new, prompt_end = tokenizer.by_id[tokens[-1]].removeprefix(prompt_end), b""
        max_new_tokens -= bool(new)
        text, unfinished = _decode(unfinished + new)
        held += text
        if stop and stop in held:
            held = held.partition(stop)[0]
            break
        while held and not stop.startswith(held):  # what may be the start of `stop` has to wait
            yield held[0]
            held = held[1:]
    yield held


def _unescape(text: str) -> str:
    r"""\n is a line end and \t a tab, unless the backslash is doubled."""
    return re.sub(r"\\(\\?[nt])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], match[1]), text)


def main(argv: list[str] | None = None) -> None:
    import checkpoint

    parser = system.run_parser(__doc__)
    parser.add_argument("--out_dir", help="RUN, as nanoGPT names it")
    parser.add_argument("--start", default="", help=r"the prompt (\n is a line end, \t a tab), or FILE:path")
    parser.add_argument("--num_samples", type=int, default=1)
    parser.add_argument("--max_new_tokens", type=int, default=300)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--top_k", type=int, default=0, help="sample from the K likeliest tokens (default: all)")
    parser.add_argument("--top_p", type=float, default=1.0, help="or from the likeliest that make up this probability")
    parser.add_argument("--stop", default="", help=r"end a sample just before this text, which takes \n and \t too")
    parser.add_argument("--order", help="block indices, such as 0,1,1,5 (default: the run's own)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.num_samples < 1 or not 0 <= args.seed < 2**63 or (args.run and args.out_dir):
        raise InputError("give one run, --num_samples of at least 1, and a --seed from 0 to 2^63")
    prompt = _unescape(args.start)
    if args.start.startswith("FILE:"):
        try:
            prompt = Path(args.start.removeprefix("FILE:")).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read the prompt ({error}); give the path of a UTF-8 file after FILE:") from error

    hardware.keep_freed_memory()
    run = checkpoint.load_run(args.run or args.out_dir, hardware.pick_device(args.device))
    torch.manual_seed(args.seed)
    options = {name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p")}
    for number in range(args.num_samples):
        waiting = f"---------------\n{prompt}" if number else prompt
        for text in run.stream(prompt, args.order, stop=_unescape(args.stop), **options):
            print(system.printable(waiting + text), end="", flush=True)
            waiting = ""
        print()


if __name__ == "__main__":
    system.as_command(main)
