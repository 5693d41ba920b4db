"""The one place that knows what earlier releases stored. checkpoint.upgrade calls it as an older file is loaded."""

import contextlib
import json
from pathlib import Path

import numpy as np

import programs
import settings
import source
from checkpoint import Stored, text_entry
from dataset import Tokenizer


def upgrade(saved: Stored, path: Path) -> Stored:
    version = saved.get("format_version", 1)
    if version < 2:
        saved = _from_format_1(saved, path)
    if version < 3 and "model" in saved:
        saved["check_order"] = list(range(saved["config"]["n_layer"]))
        if training := saved.get("training"):
            training["optimizers"] = [{"state": state, "groups": []} for state in training["optimizers"]]
    return saved


def _from_format_1(saved: Stored, path: Path) -> Stored:
    config, totals = saved["config"], saved.get("stats", saved)
    saved.setdefault("in_use", [name for name in config if config[name]])
    # The code had a digest for each file. That of programs.py once covered only the run's own sampler.
    digests = {name: digest for name, digest in totals.get("code", {}).items() if not name.startswith("config/")}
    if "trainer.py" in digests:
        digests.pop("programs.py", None)
    totals["code"] = source.short_hash(sorted(digests.items())) if digests else ""
    command = saved.get("command") or "--warmup_iters --eval_interval"
    timed = "max_iters warmup_iters eval_interval".split() if config.get("minutes") else []
    by_clock = [name for name in timed if f"--{name}" not in command]
    totals |= {"by_clock": by_clock, "changes": [], "fine_tuned_from": "", "parent": {}} | totals
    if "model" not in saved:
        return {"context": config["block_size"], "reused": bool(saved.get("outdated"))} | saved

    cfg = settings.Config(**{name: config[name] for name in config.keys() & vars(settings.Config())})
    if "opening" not in saved:  # take the token in which a paragraph's last line would end
        tokenizer = Tokenizer(saved["tokenizer"])
        saved["opening"] = next(int(t) for t in tokenizer.encode(".\n\n") if b"\n" in tokenizer.by_id[t])
    if "draws" not in saved:  # reading a run never runs its code, so only our own samplers can fill these in
        known = cfg.program in programs.SAMPLERS and not saved.get("own_sampler")
        saved["draws"] = programs.ensemble(cfg, programs.KEPT_DRAWS) if known else []
    with contextlib.suppress(OSError, ValueError):  # best.pt kept none of the run's totals
        totals = totals | json.loads(path.with_name("result.json").read_bytes())

    # What it trained on. Any tokens were among the weights.
    start = totals["fine_tuned_from"] or cfg.init_from
    arrays, earlier_runs = {}, [] if start in ("scratch", "resume") else [start]
    saved.get("training", {}).get("model", {}).pop("ngram._extra_state", None)
    if len(tokens := saved["model"].pop("ngram._extra_state", [])):
        arrays["tokens"] = tokens.numpy().view(np.uint16)
    elif config.get("ngram"):
        saved.pop("check", None)  # it was taken with tokens that are not here
    own = text_entry(cfg, saved["fingerprint"]) | ({"arrays": arrays} if arrays else {})
    saved["texts"] = [*({"run": run} for run in earlier_runs), own]
    return {"commit": totals.get("commit", "unknown"), "data": "", "own_sampler": False, "finished": True} | saved
