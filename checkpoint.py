"""The format of best.pt and ckpt.pt, and the way from one back to a model.

Both hold only tensors and plain Python values, so they load with weights_only=True. Both stand
alone: "model" (the averaged weights), "config", "order", "tokenizer". ckpt.pt adds "training".
"""

import io
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import dataset
import runlog
from cli import InputError, command, write_atomically
from dataset import Dataset
from model import GPT, Rescaler
from settings import Config
from tokenizer import Tokenizer

FORMAT_VERSION = 1
_SAMPLER_FILE = "sampler.py"  # beside the checkpoints, if a config file defined the run's sampler


def save(path: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(state | {"format_version": FORMAT_VERSION}, buffer)
    write_atomically(path, buffer.getvalue())


def locate(run: str | Path) -> Path:
    """A folder stands for its best.pt, or its ckpt.pt until there is one."""
    path = Path(run)
    if not path.is_dir():
        return path
    return path / "best.pt" if (path / "best.pt").exists() else path / "ckpt.pt"


def _newest() -> Path:
    """The run that was saved last, here or under runs/."""
    found = [*Path().glob("*/ckpt.pt"), *Path().glob("runs/**/ckpt.pt")]
    if not found:
        raise InputError(f"there is no run in runs/; name one, or train one: {command('train', 'config/shuffle.py')}")
    folder = max(found, key=lambda path: path.stat().st_mtime_ns).parent
    print(f"using the newest run, {folder}", file=sys.stderr)
    return folder


def read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}; give a folder that train.py wrote, or a .pt file in one")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load skips the checksums
                raise ValueError("bad checksum")
        state = torch.load(path, map_location="cpu", weights_only=True)
        newer = state["format_version"] > FORMAT_VERSION
    except Exception as error:
        raise InputError(f"{path} is damaged, or not a layershuffle checkpoint; use another copy") from error
    if newer:
        raise InputError(f"{path} was written by a newer version (format {state['format_version']}); upgrade")
    if unknown := sorted(state["config"].keys() - vars(Config()).keys()):
        raise InputError(
            f"{path} has keys that this code lacks ({', '.join(unknown)}); "
            "use the code that trained it, which is edited or newer, or add them to settings.py"
        )
    return state | {"config": vars(Config()) | state["config"]}  # a key added since then was off


def build_model(cfg: Config, vocab_size: int) -> GPT:
    model = GPT(cfg.model_config(vocab_size))
    if cfg.spectral:
        _add_rescalers(model, cfg)
    return model


def _add_rescalers(model: GPT, cfg: Config) -> None:
    for block in model.blocks:
        block.rescaler = Rescaler(cfg.n_embd, cfg.spectral_directions, cfg.spectral_bins)


def _load_weights(model: GPT, weights: dict[str, Any]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip(" \t.")
        raise InputError(f"the checkpoint does not fit this model ({cause}); use the code and keys it had") from error


def open_dataset(name: str, fingerprint: str) -> Dataset:
    """A run's dataset, provided that it is still what the run trained on."""
    again = command("prepare", "--input", "FILE_OR_DIR", "--dataset", name, "--tokenizer_from", "RUN")
    remedy = f"make it with its old flags and text: {again} (evaluate.py --input FILE needs none)"
    if not dataset.exists(name):
        raise InputError(f"there is no dataset in data/{name}; {remedy}")
    data = Dataset(name)
    if data.fingerprint != fingerprint:
        raise InputError(f"data/{name} has changed since this run trained on it; {remedy}")
    return data


@dataclass
class Run:
    """A trained model. Its two methods call up into the scripts, so they import them only when used."""

    cfg: Config
    model: GPT
    order: list[int]
    tokenizer: Tokenizer
    fingerprint: str
    path: Path = Path()  # of the checkpoint
    finished: bool = True
    sampler_file: Path | None = None

    def score(self, text: str) -> float:
        """Bits per byte: static, in the run's own order, at its reported stride and context."""
        import evaluate

        tokens = self.tokenizer.encode(text)
        if len(tokens) < 2:
            raise InputError("the text has under two tokens, and the first is never scored; give a longer one")
        context = evaluate._report_context(self.cfg, self.model, self.order)
        bits = evaluate.token_bits(self.model, tokens, self.order, evaluate.report_stride(self.cfg), context)
        return evaluate.bpb(bits, tokens, self.tokenizer)

    def generate(self, prompt: str = "", **options: Any) -> str:
        """The prompt and its continuation. The options are those of sample.stream."""
        import sample

        return prompt + "".join(sample.stream(self, prompt, **options))


def _sampler_file(path: Path, state: dict[str, Any]) -> Path | None:
    return path.with_name(_SAMPLER_FILE) if state.get("own_sampler") else None


def _finished(path: Path, state: dict[str, Any]) -> bool:
    """Whether the run has ended and chosen its checkpoint. If not, say so."""
    folder, last = path.parent, path.with_name("ckpt.pt")
    if path.name in ("best.pt", "ckpt.pt") and last.exists():
        finished = (folder / "result.json").exists() and (folder / "best.pt").exists()
    else:  # it has been taken out of its folder
        finished = state.get("finished", True)
    if not finished:
        weights = f"{path.name} is from step {state['step']} of {state['config']['max_iters']}"
        print(f"note: the run in {folder} is unfinished; {weights}", file=sys.stderr)
    return finished


def load_run(run: str | Path, device: torch.device | str = "cpu") -> Run:
    state = read(path := locate(run))
    cfg, tokenizer = Config(**state["config"]), Tokenizer(state["tokenizer"])
    model = build_model(cfg, tokenizer.vocab_size)
    _load_weights(model, state["model"])
    if (was := state.get("code", {}).get("model.py")) and was != runlog._code(cfg, [])["model.py"]:
        print(f"note: model.py has changed since it trained {path}, so scores may have too", file=sys.stderr)
    return Run(
        cfg,
        model.to(device).eval(),
        state["order"],
        tokenizer,
        state["fingerprint"],
        path,
        finished=_finished(path, state),
        sampler_file=_sampler_file(path, state),
    )
