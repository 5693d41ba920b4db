"""Calling a command with its arguments as they are typed."""

import contextlib
import io
import json
import shlex

import pytest

import evaluate
from system import InputError


def output(command, arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command.main(shlex.split(arguments))
    return printed.getvalue()


def evaluated(arguments):
    return json.loads(output(evaluate, arguments + " --json"))


def refused(cause):
    return pytest.raises(InputError, match=cause)
