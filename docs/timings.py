"""Time each command as a user calls it, in one or more checkouts by turns. docs/speed.md shows the result.

    python docs/timings.py CHECKOUT OLDER_CHECKOUT > docs/records/timings.csv

The text is Python's own library. The last checkout trains the models, since a newer one can open its runs.
At full size, the commands that use a model get the trained one.
"""

import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUTS = list(map(os.path.abspath, sys.argv[1:]))
TEXT = "".join(path.read_text() for path in sorted(Path(os.__file__).parent.glob("*.py")))
MODELS = {
    "scale": "config/shuffle.py --scale=cpu",
    "full": "config/shuffle.py --scale=full --batch_size=1 --max_depth=8 --eval_order=0,1,2,3,4,5,6,7",
    "quick": "config/quick.py",
}
PYTHON = """-c "import checkpoint, dataset, os, settings, train; {}; print('loaded', flush=1); {}; os._exit(0)" """
# A model so small that a step is nearly all overhead.
TINY = "settings.Config(n_embd=4, n_head=1, block_size=4, batch_size=2, dropout=0, device='cpu', compile=False)"


def seconds(command: str, checkout: str = CHECKOUTS[-1], until: str = "\0") -> float:
    """Until a line of output begins with `until`, or the command ends. The compiler's cache starts empty."""
    env = os.environ | {"PYTHONPATH": checkout, "TMPDIR": tempfile.mkdtemp(dir=Path.cwd())}
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *shlex.split(command)], env=env, stdout=subprocess.PIPE, text=True)
    for line in process.stdout or []:
        if line == "loaded\n":  # a call from Python is timed without the loading
            began = time.perf_counter()
        if line.startswith(until):
            process.kill()
    assert process.wait() <= 0, command
    return round(time.perf_counter() - began, 2)


def measure(name: str, command: str) -> None:
    print(name, size, *(seconds(command, checkout, "step") for checkout in CHECKOUTS), sep=",", flush=True)


print("model,command,size", *map(os.path.basename, CHECKOUTS), sep=",")
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    shutil.copy(Path(CHECKOUTS[0], "pretrained/shuffle_tuned.pt"), "trained.pt")
    for size in 1, 10:
        text = TEXT[: 400_000 * size]
        Path("a.txt").write_text(text)
        Path("a.json").write_text(json.dumps([{"text": line} for line in text.splitlines()]))
        with open("a.csv", "w") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(text.splitlines())])
        for kind in "txt", "csv", "json":
            measure(f",prepare.py --input a.{kind}", f"-m prepare --input a.{kind}")

        Path("b.txt").write_text(TEXT[: 50_000 * size])
        seconds("-m prepare --input b.txt")
        setup = f"training = train.Training({TINY}, dataset.Dataset('b'))"
        measure("tiny,train.fit", PYTHON.format(setup, f"train.fit(training, {200 * size})"))
        for run, options in MODELS.items():
            train = f"-m train {options} --dataset=b --max_iters=3"
            for copy in run, "other":
                seconds(f"{train} --compile=False --overwrite --out_dir={copy}")
            for flags in "", "--compile=False":
                measure(f"{run},train.py {flags}", f"{train} {flags}")
            model, characters = ("trained.pt", 500) if run == "full" else (run, 2_500)
            Path("c.txt").write_text(TEXT[-characters * size :])
            for flags in "", "--programs 4", "--adapt", "--explain":
                measure(f"{run},evaluate.py {flags}", f"-m evaluate {model} --input c.txt {flags}")
            measure(f"{run},sample.py", f"-m sample {model} --max_new_tokens {30 * size}")
            for name, call in {
                "run.score": "run.score(open('c.txt').read())",
                "run.generate": f"run.generate(max_new_tokens={30 * size})",
                "run.generate with a prompt": f"run.generate(prompt, max_new_tokens={30 * size})",
            }.items():
                setup = f"run = checkpoint.load_run('{model}'); tokens = run.encode(open('b.txt').read(9000))"
                measure(f"{run},{name}", PYTHON.format(f"{setup}; prompt = run.tokenizer.decode(tokens[:500])", call))
            measure(f"{run},compare.py", f"-m compare {run} other")
