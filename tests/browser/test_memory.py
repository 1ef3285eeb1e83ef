"""What a person sees in JupyterLab when they follow the advice about memory, and when a death meets Run All."""

from eglab.gateway import MANAGER
from eglab.scenes import EAT_MEMORY
from eglab.waiting import until
from playwright.sync_api import expect

# It nears a limit of 300Mi, and passes that as soon as the limit has risen.
NEEDS_MORE = """import pathlib, time
cgroup = pathlib.Path('/sys/fs/cgroup')
[limit] = [*cgroup.glob('memory.max'), *cgroup.glob('memory/memory.limit_in_bytes')]
big = b'x' * 190 * 2**20
while int(limit.read_text()) <= 300 * 2**20: time.sleep(0.1)
len(big + b'y') // 2**20"""
# Run All sends them at once. The gateway itself takes up the second, in a queue of its own.
CELLS = (
    "print('first', 'ran' in dir())",
    "# More room\n%kernel memory 700Mi\n%kernel idle 2h\nran = True; print('second')",
    "print('third', ran)",
)


def test_the_limit_rises_under_a_running_cell_and_run_all_stops_at_an_untold_death(make_gateway, make_jupyterlab):
    gateway = make_gateway(options=[MANAGER])
    gateway.account.grant_optional_role()
    tab = make_jupyterlab(gateway).open(gateway.spec("small", memory_limit="300Mi", memory_warning=0.7))

    tab.wait_for_output(running := tab.execute(NEEDS_MORE), "%kernel memory 600Mi")
    assert "600Mi" in tab.run("%kernel memory 600Mi")
    assert tab.result(running).endswith("190")

    tab.command("notebook:select-all")
    tab.command("notebook:delete-cell")
    until(lambda: len(tab.prompts) == 1, what="the notebook to be empty")
    for cell in CELLS:
        tab.result(tab.execute(cell))
    assert ["700Mi" in tab.output(1), "2 h" in tab.output(1), tab.output(2)] == [True, True, "third True"]

    console = tab.open_console()
    expect(console.execute(EAT_MEMORY)).to_contain_text("KernelOutOfMemory", timeout=60_000)
    tab.dismiss_dialog()
    tab.wait_for_status("Idle")
    if tab.dialog:  # the console has one of its own
        tab.dismiss_dialog()
    assert console.run("%kernel memory 1Gi\n6 * 7").endswith("42")

    tab.press(0, "Escape")  # which leaves the console
    tab.command("notebook:run-all-cells")
    assert tab.error(0) == "KernelOutOfMemory"
    until(lambda: "*" not in tab.prompts, what="the other cells to end")
    assert "has since been raised to 1Gi" in tab.red_output(0) and tab.output(0) == tab.red_output(0)
    assert (tab.prompts[:3], tab.output(1), tab.output(2)) == (["", "", ""], "", "")

    tab.command("notebook:run-all-cells")
    assert (tab.result(2), tab.output(0), tab.dialog) == ("third True", "first False", "")
