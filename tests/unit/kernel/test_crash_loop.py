from eg_proxies.kernel.crash_loop import MAX_DEATHS, SOON, CrashLoop


def test_quick_deaths_back_off_and_then_stop():
    loop = CrashLoop()
    assert [(loop.died(age=1), loop.stopped) for _ in range(4)] == [(0, False), (0.5, False), (1, False), (2, False)]
    loop.died(age=1)
    assert loop.stopped


def test_a_kernel_that_lived_a_while_starts_the_count_again():
    loop = CrashLoop()
    for _ in range(MAX_DEATHS):
        loop.died(age=1)
    assert (loop.died(age=SOON), loop.stopped, loop.died(age=1)) == (0, False, 0)


def test_the_wait_grows_no_further_once_the_loop_has_stopped():
    loop = CrashLoop()
    assert max(loop.died(age=1) for _ in range(2000)) == 4
