"""run.sh, with fake interpreters so that nothing is really installed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
VENV = Path("my checkout/.venv")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs bash, signals and links")

# It notes each step in ./steps. Environment variables say what it has, and how it fails.
FAKE_PYTHON = r"""
note() { echo "$1" >>steps; }
case "$*" in
    --version) echo "Python $version" ;;
    *base_prefix*) echo "$version" ;;
    *metadata*) echo "${TORCH:?}" ;;
    "-c import"*) [[ " $LACKS " != *" ${2#import } "* ]] ;;
    "-m venv"*)
        for folder in bin Scripts; do mkdir -p "${!#}/$folder"; cp "$0" "${!#}/$folder/python"; done
        note venv; echo "$*"; exit ${VENV_STATUS:-0} ;;
    "-m pip"*) note pip; sed 's/ *#.*//' "${!#}" >asked_of_pip; exit ${PIP_STATUS:-0} ;;
    "-m pytest"*) echo pytest >>../steps ;;
    *signal*)
        trap 'note signalled' TERM; note train
        exec >/dev/null 2>&1  # so that the test waits for run.sh alone
        sleep 0.1; kill $PPID; sleep 0.4; note saved; exit 143 ;;
    *) note train; echo "$version ${*:2}" >trained; [[ "$*" == *pydoc* ]] || exit ${STATUS:-0} ;;
esac
"""


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A checkout, and a PATH that holds only a few tools and python3."""
    monkeypatch.chdir(tmp_path)
    Path("bin").mkdir()
    VENV.parent.mkdir()
    for file in "run.sh", "requirements.txt", "requirements-dev.txt":
        shutil.copy(ROOT / file, VENV.parent)
    for tool in "bash cp dirname grep mkdir rm sed sleep".split():
        Path("bin", tool).symlink_to(shutil.which(tool))
    add_python("bin/python3", "3.10.0")


def add_python(path, version):
    Path(path).write_text(f"#!/bin/bash\nversion={version}{FAKE_PYTHON}")
    Path(path).chmod(0o755)


def run(*args, **env):
    Path("steps").write_text("")
    env["PATH"] = Path("bin").resolve()
    done = subprocess.run(["my checkout/run.sh", *args], env=env, capture_output=True, text=True, timeout=20)
    done.steps = " ".join(words("steps"))
    return done


def words(path):
    return Path(path).read_text().split()


@pytest.mark.parametrize("version", ["3.1.4", "3.9.6", "3.15.0"])
def test_an_unsupported_python_is_refused_before_anything_is_made(version):
    add_python("bin/python3", version)
    for done in run(), run(PYTHON="python3"), run(PYTHON="absent"):
        assert done.returncode == 1 and "3.10" in done.stderr and not VENV.exists()
    add_python("bin/python3.12", "3.12.1")
    assert run().steps == "venv pip train"


def test_pip_runs_only_for_new_requirements():
    assert run().steps == "venv pip train"
    assert run(TORCH="2.13.0").steps == "train"
    assert run("test", TORCH="2.13.0").steps == "pip pytest"
    assert run("test").steps == "pytest" and run().steps == "train"


def test_the_named_python_is_used_and_a_bad_one_costs_nothing():
    add_python("bin/other", "3.14.0")
    run()
    assert run(PYTHON="other").steps == "venv pip train"
    assert run(PYTHON="absent").returncode == 1
    assert run().steps == "train" and words("trained") == ["3.14.0", "config/shuffle.py"]


def test_a_broken_environment_is_mended():
    assert run(VENV_STATUS="1").returncode == 1 and not VENV.exists()
    assert run(PIP_STATUS="1").steps == "venv pip"
    assert run().steps == "pip train"
    (VENV / "bin/python").unlink()
    assert run().steps == "venv pip train"


def test_an_environment_that_the_user_made_is_never_deleted():
    (VENV / "mine").mkdir(parents=True)
    assert ".venv" in run().stderr and (VENV / "mine").exists()


def test_without_ensurepip_the_systems_packages_are_borrowed():
    assert "python3-venv" in run(LACKS="ensurepip pip").stderr and not VENV.exists()
    assert "--system-site-packages" in run(LACKS="ensurepip").stdout


@pytest.mark.parametrize("version", ["2.11.0a0+git", "2.13.1", "2.20.0+cu126", "3.0.0"])
def test_a_recent_torch_is_kept(version):
    run(TORCH=version)
    assert "torch" in words("asked_of_pip")  # which any version satisfies


@pytest.mark.parametrize("version", ["", "2.1.2", "2.9.1", "2.10.0"])
def test_a_missing_or_old_torch_gives_way_to_the_tested_one(version):
    run(TORCH=version)
    assert words("asked_of_pip")[0] == words(ROOT / "requirements.txt")[0]


@pytest.mark.parametrize("system", ["linux-gnu", "msys"])
def test_only_a_new_run_whose_download_failed_becomes_the_scale_model_on_pydoc(system):
    done = run("--scale=full", "--seed=2", STATUS="3", OSTYPE=system)
    options = dict(flag.split("=") for flag in words("trained")[1:])  # the last flag wins
    assert options == {"--scale": "cpu", "--seed": "2", "--dataset": "pydoc"}
    assert done.returncode == 0 and "pydoc" in done.stdout and "--scale=cpu" in done.stdout
    for args, status in (["--init_from=resume"], 3), (["--init_from", "resume"], 3), ([], 1):
        done = run(*args, STATUS=str(status), OSTYPE=system)
        assert done.returncode == status and done.steps == "train"


def test_a_signal_reaches_the_trainer_and_waits_for_it_to_save():
    done = run("signal")  # this trainer sends SIGTERM to run.sh
    assert done.returncode == 143 and done.steps == "venv pip train signalled saved"


def test_git_bash_never_kills_the_trainer():
    assert run("signal", OSTYPE="msys").steps in ("venv pip train", "venv pip train saved")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_windows_checkout_has_the_same_bytes():
    stored = [path.relative_to(ROOT) for path in ROOT.glob("tests/release/*/*/*/*.*") if path.is_file()]
    shutil.copytree(ROOT / "tests/release", "tests/release")
    for file in "run.sh", ".gitattributes":
        shutil.copy(ROOT / file, ".")
    for args in "init -q", "add .", "checkout-index --all --prefix=copy/":
        subprocess.run(["git", "-c", "core.autocrlf=true", *args.split()], check=True, capture_output=True)
    assert stored
    for file in "run.sh", *stored:
        assert Path("copy", file).read_bytes() == (ROOT / file).read_bytes()
