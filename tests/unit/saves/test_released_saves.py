"""The last release saves every value that its own tests know, and this code restores them."""

import asyncio
import json

import pytest
from eglab.last_release import SOURCE
from eglab.paths import LAST_RELEASE

from eg_proxies.model.variables import Save

from .shells import shell

SAVE = """
import asyncio, json, pathlib, sys
from tests.unit.saves.shells import HEADER, shell
from tests.unit.saves.test_values import KEPT

async def main(folder):
    async with shell(folder) as kernel:
        await kernel.run("\\n".join(before for before, _ in KEPT.values()))
        saved = await kernel.save(folder / "saves")
    print(json.dumps([HEADER.name, saved.size, [after for _, after in KEPT.values()]]))

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


async def test_all_that_the_last_release_could_keep_comes_back(tmp_path):
    if not SOURCE.exists():
        pytest.skip("needs the last release: run `make prepare ARGS=last_release` as root")
    saving = await asyncio.create_subprocess_exec(
        LAST_RELEASE / "bin/python", "-Bc", SAVE, tmp_path, cwd=SOURCE, stdout=asyncio.subprocess.PIPE
    )
    name, size, checks = json.loads((await saving.communicate())[0])
    async with shell(tmp_path, LAST_RELEASE / "bin/python") as kernel:
        assert (await kernel.restore(Save(str(tmp_path / "saves"), name, size, 1, ""))).left_out == ()
        for check in checks:
            await kernel.run(check)
    assert len(checks) > 30
