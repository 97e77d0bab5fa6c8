"""What a user's program may rely on, in a form that a release can store."""

import contextlib
import inspect
import io
import re
import sys
from unittest import mock

import normlib
from normlib import bench, explanation
from normlib.bench import __main__ as bench_command
from normlib.bench.cases import SUITES
from normlib.check import __main__ as check_command


def signatures():
    """Each public callable's parameters, as [name, kind, default]."""
    found = [explanation.Explanation, explanation.NormCall]
    for module in (normlib, normlib.functional, normlib.nn, bench):
        found += filter(callable, (getattr(module, name) for name in module.__all__))
    named = {target.__name__: target for target in found}
    named |= {f"{name}.forward": getattr(normlib.nn, name).forward for name in normlib.nn.__all__}
    return {
        name: [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(target).parameters.values()
        ]
        for name, target in named.items()
    }


def usage_words(main):
    """The flags and choices in a command's usage."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main()
    usage = text.getvalue().split("\n\n")[0]
    return sorted(set(re.findall(r"--[a-z-]+|(?<=[{,])\w+", usage)))


def command_words():
    found = {"suites": sorted(SUITES)}
    for name, *_ in bench_command.COMMANDS:
        found[name] = usage_words(lambda name=name: bench_command.main([name, "--help"]))
    with mock.patch.object(sys, "argv", ["check", "--help"]):
        return found | {"check": usage_words(check_command.main)}
