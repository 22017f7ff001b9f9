"""Write the references of the command line and the SDK from the code. `make schemas` runs it."""

import ast
import inspect
import textwrap
from enum import Enum
from itertools import pairwise
from pathlib import Path

import click

import coordinator
from coordinator.cli import COMMANDS, load_command
from coordinator.cli import coordinator as root
from coordinator.testing import MemoryCell

FOLDER = Path(__file__).parents[2] / "docs" / "reference"
GENERATED = "<!-- `make schemas` writes this page from the code. -->"


def cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return ["\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)] if rows else []


def command_sections(command, parent):
    context = click.Context(command, parent, command.name)
    is_group = isinstance(command, click.Group)
    yield f"{'##' if parent.parent is None else '###'} {context.command_path}"
    if not is_group or command.invoke_without_command:
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
        yield f"```text\n{usage}\n```"
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        yield f"```text{paragraph[1:]}\n```" if paragraph.startswith("\b") else paragraph
    own = [
        p
        for p in command.params
        if isinstance(p, click.Option) and p.name not in ("config", "json")
    ]
    records = filter(None, (option.get_help_record(context) for option in own))
    yield from table(["Option", "Meaning"], [[f"`{names}`", text] for names, text in records])
    for each in command.commands.values() if is_group else ():
        yield from command_sections(each, context)


def cli():
    top = click.Context(root, info_name="coordinator", **root.context_settings)
    yield "# Command line"
    yield GENERATED
    yield (
        "For example, `coordinator sandbox suspend box-1 --wait` suspends a sandbox. Every command "
        "also takes `--config FILE`, in place of the variable `COORDINATOR_CONFIG`, and `--json`. "
        "[Results and exit codes](results.md) says what each prints."
    )
    listed = [
        [f"[`{name}`](#coordinator-{name})", summary] for name, (_, summary) in COMMANDS.items()
    ]
    yield from table(["Command", "Does"], listed)
    for name in COMMANDS:
        yield from command_sections(load_command(name), top)


def signature(node, owner=None):
    decorators = {ast.unparse(each) for each in node.decorator_list}
    if node.args.args and node.args.args[0].arg in ("self", "cls"):
        del node.args.args[0]
    is_async = isinstance(node, ast.AsyncFunctionDef)
    how = "await " if is_async else ""
    returns = f" -> {ast.unparse(node.returns)}"
    if decorators & {"contextmanager", "asynccontextmanager"}:
        how, given = "async with " if is_async else "with ", ast.unparse(node.returns.slice)
        returns = "" if given == "None" else f" as {owner if given == 'Self' else given}"
    elif is_async and returns.startswith(" -> Async"):
        how, returns = "async for ... in ", f": {ast.unparse(node.returns)}"
    name = owner if node.name == "__init__" else node.name
    name = f"{owner}.{name}" if "classmethod" in decorators else name
    return f"{how}{name}({ast.unparse(node.args)}){returns * (node.name != '__init__')}"


def attributes(node):
    """Yield the name, type and docstring of each annotated attribute and each property."""
    starts = [each.body for each in node.body if getattr(each, "name", "") == "__init__"]
    for body in (node.body, *starts):
        for each, following in pairwise([*body, None]):
            if isinstance(each, ast.AnnAssign):
                said = (
                    following.value.value
                    if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
                    else ""
                )
                yield ast.unparse(each.target).removeprefix("self."), each.annotation, said
            elif is_property(each):
                yield each.name, each.returns, ast.get_docstring(each) or ""


def is_property(node):
    return any("property" in ast.unparse(each) for each in getattr(node, "decorator_list", ()))


def described(thing):
    [node] = ast.parse(textwrap.dedent(inspect.getsource(thing))).body
    yield f"## {thing.__name__}"
    if inspect.isfunction(thing):
        yield f"`{signature(node)}`"
    yield ast.get_docstring(node) or missing(thing.__name__)
    if inspect.isfunction(thing):
        return
    if issubclass(thing, Exception):
        yield f"It is a kind of {' and '.join(f'`{base.__name__}`' for base in thing.__bases__)}."
    if issubclass(thing, Enum):
        yield f"Its values are {', '.join(f'`{each.value}`' for each in thing)}."
    rows = [[f"`{name}`", f"`{ast.unparse(kind)}`", said] for name, kind, said in attributes(node)]
    yield from table(["Attribute", "Type", "Notes"], [row for row in rows if row[0][1] != "_"])
    for each in node.body:
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) and not is_property(each):
            is_constructor = each.name == "__init__" and thing in (coordinator.Fence, MemoryCell)
            if is_constructor or not each.name.startswith("_"):
                said = ast.get_docstring(each) or (
                    "" if is_constructor else missing(f"{thing.__name__}.{each.name}")
                )
                yield f"### {thing.__name__}{'()' if is_constructor else f'.{each.name}'}"
                yield f"`{signature(each, thing.__name__)}`"
                yield from filter(None, [said])


def missing(name):
    raise AssertionError(f"{name} is public, so it needs a docstring")


def sdk():
    things = [*(getattr(coordinator, name) for name in coordinator.__all__), MemoryCell]
    yield "# Python SDK"
    yield GENERATED
    yield (
        "Import each of these as in `from coordinator import Authority`, except `MemoryCell`, "
        "which is in `coordinator.testing`. [Calling the cell from Python](../guides/python.md) "
        "and [Writing a supervisor](../guides/supervisor.md) show them in use."
    )
    yield ", ".join(f"[{each.__name__}](#{each.__name__.lower()})" for each in things)
    for thing in things:
        yield from described(thing)


def pages():
    return {FOLDER / f"{make.__name__}.md": "\n\n".join(make()) + "\n" for make in (cli, sdk)}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
