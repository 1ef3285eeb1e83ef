"""What a person sees in JupyterLab when their files make a restart slow, or stand in its way."""

from eglab.s3 import s3_server

LOOK = "import os; 'x' in dir(), os.path.exists('small'), os.path.exists('large')"


def test_a_slow_restart_shows_its_progress_and_a_refused_one_stops_the_next_cell(make_gateway, make_jupyterlab):
    with s3_server() as store:
        gateway = make_gateway(store.env)
        tab = make_jupyterlab(gateway).open(gateway.spec("bounded", max_save_size="4Mi"))
        tab.run("x = 1; open('small', 'wb').write(bytes(3 * 10**6))")
        with store.frozen():
            assert tab.restart() == 200
            cell = tab.execute(LOOK)
            tab.wait_for_output(cell, "Saving files: ")
        assert tab.result(cell) == "(False, True, False)"

        tab.run("x = 1; open('large', 'wb').write(b'x' * 2**23)")
        assert tab.restart() == 200  # after any other status, JupyterLab would send no further cell
        cell = tab.execute(LOOK)
        assert tab.error(cell) == "RestartRefused"
        assert "large (too large" in tab.output(cell) and "Restart again before" in tab.output(cell)
        assert tab.run(LOOK) == "(True, True, True)"
        assert tab.restart() == 200
        shown = tab.run(LOOK)
        assert ("Not kept: " in shown, shown.endswith("(False, True, False)"), tab.dialog) == (True, True, "")
