"""surface.txt lists the names and flags that a release's user docs show. They must keep working."""

import inspect
from pathlib import Path

import click
import yaml
from support.tools import ROOT

import stateward
from stateward.cli import root


def parameters(function):
    """A position is public too, where an argument can be passed by it."""
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{at}:"
            yield place + parameter.name
            if parameter.default is not parameter.empty:
                yield f"{place}{parameter.name}="


def library():
    for name in stateward.__all__:
        thing = getattr(stateward, name)
        yield name
        if not inspect.isclass(thing):
            yield from (f"{name}({parameter})" for parameter in parameters(thing))
        elif issubclass(thing, Exception):
            for base in thing.__mro__[1:]:
                yield f"{name} is a {base.__name__}, exit {getattr(thing, 'exit_status', 1)}"
        elif hasattr(thing, "__struct_fields__"):
            yield from (f"{name}({parameter})" for parameter in parameters(thing))
        else:
            for member, value in {**inspect.get_annotations(thing), **vars(thing)}.items():
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    if inspect.isfunction(value):
                        yield from (f"{name}.{member}({p})" for p in parameters(value))


def commands(command=root, path="stateward"):
    yield path
    for parameter in command.params:
        yield from (f"{path} {name}" for name in (*parameter.opts, *parameter.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def action():
    described = yaml.safe_load((ROOT / "action.yml").read_text())
    return [f"action {part} {name}" for part in ("inputs", "outputs") for name in described[part]]


def surface():
    return {*library(), *commands(), *action()}


def test_what_the_docs_of_a_release_showed_is_still_there():
    promised = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert sorted(promised - surface()) == []
