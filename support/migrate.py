"""The one place that knows what earlier releases stored. Everything else sees today's format."""

import contextlib
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

import programs
from settings import TIMED_KEYS, Config
from support.source import short_hash
from support.tokenizer import Tokenizer

FORMAT_VERSION = 2
_NGRAM_TOKENS = "ngram._extra_state"  # among the weights, in format 1

Stored = dict[str, Any]


def upgrade(saved: Stored, path: Path) -> Stored:
    """A checkpoint, result.json or result file of format 1, as it would be stored today."""
    if saved.get("format_version", 1) >= FORMAT_VERSION:
        return saved
    config = saved["config"]
    saved.setdefault("in_use", list(config))

    totals = saved.get("stats", saved)
    # The code had a digest for each file. That of programs.py once covered only the run's own sampler.
    digests = {name: digest for name, digest in totals.get("code", {}).items() if not name.startswith("config/")}
    if "trainer.py" in digests:
        digests.pop("programs.py", None)
    totals["code"] = short_hash(sorted(digests.items())) if digests else ""
    command = saved.get("command") or "--warmup_iters --eval_interval"
    totals.setdefault("by_clock", [name for name in TIMED_KEYS if config.get("minutes") and f"--{name}" not in command])
    for name, default in {"changes": [], "fine_tuned_from": "", "parent": {}}.items():
        totals.setdefault(name, default)
    if "model" not in saved:
        return {"context": config.get("block_size", Config.block_size), "reused": bool(saved.get("outdated"))} | saved

    cfg = Config(**{name: value for name, value in config.items() if name in vars(Config())})
    if "opening" not in saved:  # take the token in which a paragraph's last line would end
        tokenizer = Tokenizer(saved["tokenizer"])
        saved["opening"] = next(int(t) for t in tokenizer.encode(".\n\n") if "\n" in tokenizer.decode([t]))
    if "draws" not in saved:  # reading a run never runs its code, so only our own samplers can fill these in
        known = cfg.program in programs.SAMPLERS and not saved.get("own_sampler")
        saved["draws"] = programs.ensemble(cfg, programs.KEPT_DRAWS) if known else []
    with contextlib.suppress(OSError, ValueError):  # best.pt kept none of the run's totals
        totals = totals | json.loads(path.with_name("result.json").read_bytes())
    saved["texts"] = _texts(saved, cfg, path, totals["fine_tuned_from"] or cfg.init_from)
    return {"commit": totals.get("commit", "unknown"), "data": "", "own_sampler": False, "finished": True} | saved


def _texts(saved: Stored, cfg: Config, path: Path, start: str) -> list[Stored]:
    """What the run trained on. Its tokens were inside the checkpoint, and its hashes were in seen.npz beside it."""
    own: Stored = {"dataset": cfg.dataset, "fingerprint": saved["fingerprint"], "train_tokens": cfg.train_tokens}
    arrays, earlier = {}, [] if start in ("scratch", "resume") else [start]
    saved.get("training", {}).get("model", {}).pop(_NGRAM_TOKENS, None)
    if len(tokens := saved["model"].pop(_NGRAM_TOKENS, [])):
        arrays["tokens"] = tokens.numpy().view(np.uint16)
    elif cfg.ngram:
        saved.pop("check", None)  # it was taken with an n-gram that is not here
    unreadable = OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile
    with contextlib.suppress(*unreadable), np.load(path.with_name("seen.npz")) as seen:
        if seen["fingerprint"] == saved["fingerprint"]:  # these cover the runs before it too, but for the unread
            arrays["hashes"], earlier = seen["hashes"], seen["unread"].tolist()
    return [*({"run": run} for run in earlier), own | {"counted": True} | ({"arrays": arrays} if arrays else {})]
