"""Generate text from a run.

python sample.py [RUN] --start "ROMEO." --temperature 0.8     # by default the newest run
python sample.py RUN --start FILE:prompt.txt --num_samples 5 --top_p 0.9 --stop '\\n\\n'
python sample.py RUN --order 7,6,5,4,3,2,1,0
"""

import re
from pathlib import Path

import torch

import checkpoint
from support import cli, generation, hardware
from support.cli import InputError


def _unescape(text: str) -> str:
    r"""\n is a line end and \t a tab, unless the backslash is doubled."""
    return re.sub(r"\\(\\?[nt])", lambda match: {"n": "\n", "t": "\t"}.get(match[1], match[1]), text)


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("run", metavar="RUN", nargs="?", help="a run's folder, or a checkpoint (default: the newest)")
    parser.add_argument("--out_dir", help="the same, as nanoGPT names it")
    parser.add_argument("--start", default="", help=r"the prompt (\n is a line end, \t a tab), or FILE:path")
    parser.add_argument("--num_samples", type=int, default=1)
    parser.add_argument("--max_new_tokens", type=int, default=300)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--top_k", type=int, default=0, help="sample from the K likeliest tokens (default: all)")
    parser.add_argument("--top_p", type=float, default=1.0, help="or from the likeliest that make up this probability")
    parser.add_argument("--stop", default="", help=r"end a sample just before this text, which takes \n and \t too")
    parser.add_argument("--order", help="block indices, such as 0,1,1,5 (default: the run's own)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)
    if args.num_samples < 1 or not 0 <= args.seed < 2**63:
        raise InputError("--num_samples must be at least 1, and --seed 0 or more and below 2^63")
    prompt = _unescape(args.start)
    if args.start.startswith("FILE:"):
        path = Path(args.start.removeprefix("FILE:")).expanduser()
        try:
            prompt = path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read the prompt ({error}); give the path of a UTF-8 file after FILE:") from error

    hardware.keep_freed_memory()
    run = checkpoint.load_run(args.run or args.out_dir, hardware.pick_device(args.device))
    run.order = run.pick(args.order)
    torch.manual_seed(args.seed)
    options = args.max_new_tokens, args.temperature, args.top_k, args.top_p, _unescape(args.stop)
    for number in range(args.num_samples):
        shown = prompt if number == 0 else f"---------------\n{prompt}"
        for text in generation.stream(run, prompt, *options):
            print(shown + text, end="", flush=True)
            shown = ""
        print(shown)


if __name__ == "__main__":
    cli.run(main)
