"""docs/settings.md and the commands' help agree with the code."""

import json
import os
import re
import shlex
from functools import partial

import pytest
from eglab.paths import REPO
from typer.main import get_command

from eg_proxies.cli.main import app
from eg_proxies.config import kinds, variables
from eg_proxies.config.parsing import durations, quantities, scalars, structures
from eg_proxies.config.settings import SETTINGS, AccessSettings, GatewaySettings, KernelSettings, MessageLimits
from eg_proxies.manifests import templates
from eg_proxies.messaging import message, wire

from ..commands import PACKAGED, cli, config_of

PAGE = REPO / "docs/settings.md"
COMMANDS = get_command(app).commands
SPELLINGS = re.findall(r"^\| (\w+) \| (`.*`) \| (\S+)", PAGE.read_text().split("## Spellings")[1], re.M)


def settings_table():
    packaged = config_of(PACKAGED / "python_managed")
    yield "Setting", "Kind", "Default", "Packaged", "Meaning"
    for name, setting in SETTINGS.items():
        if setting.group is KernelSettings:
            ours = setting.describe(setting.kind.parse(packaged[name])) if name in packaged else ""
            yield f"`{name}`", setting.kind.name, setting.describe(setting.default), ours, setting.meaning


def group_table(group):
    yield "Setting", "Kind", "Default", "Meaning"
    for name, setting in SETTINGS.items():
        if setting.group is group:
            yield f"`{name}`", setting.kind.name, setting.describe(setting.default), setting.meaning


def limits_table():
    yield "Input", "Limit"
    yield "A number with its unit, or a switch", f"{scalars.LONGEST_VALUE} characters"
    yield "Memory", f"{quantities.LEAST_MEMORY // 2**20} MiB to {quantities.MAX_MEMORY // 2**50} PiB"
    yield "CPU", f"1m to {quantities.MAX_MILLICORES // 1000:,} cores"
    yield "A duration", f"{durations.LONGEST // (365 * 86400)} years"
    size = f"{structures.LONGEST_TEXT:,} characters, {structures.DEEPEST_NESTING} levels deep"
    yield "A list or a mapping given as text", f"{size}, with no YAML aliases"
    yield "The variables of a start", f"{variables.MAX_VARIABLES}, and {variables.MAX_VARIABLES_SIZE:,} bytes together"
    yield (
        "One of them",
        f"{variables.MAX_VARIABLE_SIZE:,} bytes, and 4,096 characters in a request (Enterprise Gateway's limit)",
    )
    yield "`KERNEL_USERNAME`", f"{variables.MAX_USERNAME} characters"
    header = f"{message.LONGEST_HEADER:,} bytes and {message.DEEPEST_NESTING} levels in each header"
    yield "A Jupyter message", f"{header}, and {wire.MAX_PARTS:,} parts"
    yield "A warm pool", f"{kinds.MAX_POOL_SIZE:,} pods, and {kinds.MAX_IMPORTS} modules in `warm_imports`"
    yield f"A rendered `{templates.NAME}`", f"{templates.MAX_MANIFEST:,} characters"


TABLES = {
    "settings": settings_table,
    "gateway settings": partial(group_table, GatewaySettings),
    "access settings": partial(group_table, AccessSettings),
    "message limits": partial(group_table, MessageLimits),
    "limits": limits_table,
}


@pytest.mark.parametrize(("block", "table"), TABLES.items())
def test_the_generated_tables_are_current(block, table):
    header, *rows = (f"| {' | '.join(row)} |\n" for row in table())
    body = "".join([header, "|---" * (header.count("|") - 1) + "|\n", *rows])
    pattern = rf"(<!-- {block}: .*?-->\n).*?(<!-- end -->)"
    current, found = re.subn(pattern, lambda match: match[1] + body + match[2], PAGE.read_text(), flags=re.S)
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(current)
    assert found == 1
    assert PAGE.read_text() == current, "docs/settings.md is stale. Run: UPDATE_DOCS=1 make unit"


def test_every_documented_spelling_means_what_the_page_says():
    parsers = {setting.kind.name: setting.kind.parse for setting in reversed(SETTINGS.values())}
    assert {kind for kind, *_ in SPELLINGS} == {kind for kind in parsers if kind != "text" and " or " not in kind}
    for kind, spellings, meaning in SPELLINGS:
        for typed in re.findall(r"`([^`]+)`", spellings):
            assert parsers[kind](typed) == json.loads(meaning), typed


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_with_an_example_that_parses(name):
    program, command, *arguments = shlex.split(cli(name, "--help").stdout.split("Example:")[1])
    assert (program, command) == ("eg-proxies", name)
    assert COMMANDS[name].make_context(name, arguments).params


def test_the_page_names_every_option():
    page = (REPO / "docs/commands.md").read_text()
    for name, command in COMMANDS.items():
        assert f"\n## {name}\n" in page
        options = {flag for option in command.params if option.name not in SETTINGS for flag in option.opts}
        assert {flag for flag in options if flag.startswith("--")} <= set(re.findall(r"--[a-z-]+", page))
