"""The router by itself, between fake websockets and a pod whose every message the test writes."""

import json
import sys
from unittest.mock import Mock

import pytest

from eg_proxies.messaging import notices, wire
from eg_proxies.messaging.router import Mode
from eg_proxies.model.causes import Cause, Termination
from eg_proxies.model.notice import Code, Notice

from ..builders import MIB
from .ends import Page, Pod, lose_pod, setting

# What counts as busy, and as activity


async def test_a_silent_cell_is_busy_through_a_reload_and_a_closed_browser():
    router, pod, page = setting()
    pod.begin(cell := page.send())
    pod.finish(page.send("kernel_info_request", "control"))
    router.leave(page)
    assert router.demand.busy
    pod.finish(cell)
    assert not router.demand.busy


@pytest.mark.parametrize(
    ("kind", "content", "counts"),
    [
        ("comm_msg", {"comm_id": "slider"}, True),
        ("complete_request", {}, True),
        ("kernel_info_request", {}, False),
        ("usage_request", {}, False),
        ("comm_open", {"comm_id": "c", "target_name": "jupyter.widget.control"}, False),
    ],
)
async def test_what_counts_as_activity(kind, content, counts):
    now = 0
    router, pod, page = setting(lambda: now)
    now = 1000
    pod.begin(request := page.send(kind, **content))
    pod.say(request, "status", execution_state="idle")
    assert router.demand.last_active == 1000 * counts


async def test_waiting_for_input_is_idle_and_the_prompt_is_closed_with_the_pod():
    router, pod, page = setting()
    pod.begin(cell := page.send())
    pod.say(cell, "input_request", "stdin")
    assert not router.demand.busy
    page.send("input_reply", "stdin")
    assert router.demand.busy
    pod.say(cell, "stream", text="a result")
    pod.say(cell, "input_request", "stdin")
    lose_pod(router)
    shown = await page.received("stream", "clear_output", "error")
    assert [each.kind for each in shown] == ["stream", "clear_output", "stream", "error"]
    assert [each.channel for each in await page.received("shutdown_reply")] == ["iopub"]


async def test_a_prompt_that_overtakes_an_earlier_cells_statuses_stays_open():
    router, pod, page = setting()
    first, second = page.send(), page.send()
    pod.say(second, "input_request", "stdin")
    pod.begin(first)
    pod.finish(first)
    pod.begin(second)
    assert not router.demand.busy


async def test_a_prompt_that_comes_after_its_cell_has_ended_does_not_hide_the_next_cell():
    router, pod, page = setting()
    pod.finish(ended := page.send())
    pod.say(ended, "input_request", "stdin")
    pod.begin(page.send())
    assert router.demand.busy


@pytest.mark.parametrize("kind", ["execute_request", "comm_msg"])
async def test_a_cell_with_no_reply_or_a_widgets_callback_is_busy_until_it_goes_idle(kind):
    router, pod, page = setting()
    pod.begin(request := page.send(kind))
    assert router.demand.busy
    pod.say(request, "status", execution_state="idle")
    assert not router.demand.busy


@pytest.mark.parametrize("odd", [{"header": {"msg_id": None}}, {"channel": "stdin"}, {"channel": "control"}, {}])
async def test_a_later_reply_settles_a_cell_that_the_kernel_ignored(odd):
    router, pod, page = setting()
    page.send(**odd)
    pod.finish(page.send())
    assert not router.demand.busy


# Notices


async def test_each_page_is_told_once_at_its_own_next_visible_cell():
    router, pod, page = setting()
    console = Page(router, "console")
    pod.finish(console.send("kernel_info_request"))
    silent, running = page.send(silent=True), page.send()
    lose_pod(router)
    assert (await page.text(silent), await page.text(running)) == ([], ["It died."])

    probe, cells = console.send(silent=True), [page.send(), console.send(), console.send()]
    assert router.demand.wants_pod
    Pod(router)
    assert [await page.text(cell) for cell in (probe, *cells)] == [[], [], ["It died.\n"], []]


@pytest.mark.parametrize(
    ("outputs", "shown"),
    [
        (["1"], ["notice", "1"]),
        ([False, "1"], ["1", "notice"]),
        (["1", True, "2", True], ["2", "notice"]),
        (["1", True], ["notice", "1"]),
    ],
)
async def test_a_notice_is_there_when_a_cell_that_clears_its_output_ends(outputs, shown):
    router, _, page = setting()
    lose_pod(router, Termination(Cause.CULLED, "notice"))
    cell = page.send()
    pod = Pod(router)
    for output in outputs:
        pod.say(cell, *(["stream"] if isinstance(output, str) else ["clear_output"]), text=output, wait=output)
    pod.finish(cell)
    area, clears_next = [], False
    for message in await page.received("stream", "clear_output", under=cell):
        if message.kind == "clear_output":
            area, clears_next = (area, True) if message.field("wait") else ([], False)
        else:
            area, clears_next = [*([] if clears_next else area), message.field("text").strip()], False
    assert area == shown


async def test_a_warning_to_a_running_cell_is_shown_again_if_the_cell_erases_it():
    router, _, page = setting()
    lose_pod(router)
    cell, pod = page.send(), Pod(router)
    router.tell_running_cell(Notice(Code.MEMORY_WARNING, "erased"))
    pod.say(cell, "clear_output")
    router.tell_running_cell(Notice(Code.MEMORY_WARNING, "kept"))
    pod.finish(cell)
    assert await page.text(cell) == ["It died.\n", "erased\n", "kept\n", "It died.\n", "erased\n"]


@pytest.mark.parametrize(("order", "times"), [(["enter", "clear", "leave"], 1), (["enter", "leave", "clear"], 2)])
async def test_an_output_widget_clears_only_itself_and_not_the_notice(order, times):
    router, _, page = setting()
    lose_pod(router)
    cell, pod = page.send(), Pod(router)
    for step in order:
        state = {"msg_id": cell.id if step == "enter" else ""}
        pod.say(cell, "clear_output" if step == "clear" else "comm_msg", comm_id="out", data={"state": state})
    pod.finish(cell)
    assert await page.text(cell) == ["It died.\n"] * times


async def test_the_banner_is_rewritten_in_place_with_its_time_and_then_removed():
    router, pod, page = setting(lambda: 90_000)
    pod.finish(cell := page.send())
    for text in ("soon", "soon", "asleep", "", "not shown"):
        router.show_banner(Notice(Code.ASLEEP, text) if text else None, unasked=text == "soon")
    messages = await page.received("display_data", "update_display_data")
    shown = [each.field("data").get("text/plain") for each in messages]
    assert shown == ["As of 01:00 UTC on 1970-01-02: soon", "As of 01:00 UTC on 1970-01-02: asleep", None]
    assert (messages[0].parent_id, len({each.field("transient")["display_id"] for each in messages})) == (cell.id, 1)


async def test_only_the_present_pods_subshells_are_passed_on():
    router, pod, page = setting()
    pod.finish(page.send("create_subshell_request", "control"), subshell_id="old")
    page.send("comm_msg", header={"subshell_id": "old"})
    lose_pod(router)
    fresh = Pod(router)
    page.send("comm_msg", header={"subshell_id": "old"})
    assert [b"subshell_id" in each.got[-1].frames[0] for each in (pod, fresh)] == [True, False]


async def test_the_next_pod_is_given_the_debuggers_breakpoints_under_its_own_paths():
    router, pod, page = setting()

    def debug(command, body=None, **arguments):
        request = page.send("debug_request", "control", command=command, arguments=arguments)
        pod.finish(request, command=command, body=body)

    debug("debugInfo", {"tmpFilePrefix": "/old/"})
    debug("initialize")
    debug("attach")
    debug("dumpCell", {"sourcePath": "/old/a.py"}, code="x = 1")
    debug("setBreakpoints", source={"path": "/old/a.py"}, breakpoints=[{"line": 1}])
    lose_pod(router)
    [info] = await page.received("debug_reply", under=page.send("debug_request", "control", command="debugInfo"))
    assert (info.field("body")["isStarted"], router.demand.wants_pod) == (True, False)

    pod = Pod(router)
    pod.send = lambda request: (pod.got.append(request), pod.finish(request, body={"tmpFilePrefix": "/new/"}))
    pod.control.greet_new_pod()
    await router.changes.until(lambda: pod.control.ready, 5)
    commands = [each.field("command") for each in pod.got]
    assert commands == ["debugInfo", "initialize", "attach", "dumpCell", "setBreakpoints", "configurationDone"]
    assert pod.got[4].field("arguments") == {"source": {"path": "/new/a.py"}, "breakpoints": [{"line": 1}]}
    pod.say(pod.got[0], "debug_event", path="/new/a.py")
    assert [each.field("path") for each in await page.received("debug_event")] == ["/old/a.py"]


# Bounds


@pytest.mark.parametrize("limit", [{"max_waiting_messages": 3}, {"max_waiting_size": 3 * MIB}])
async def test_cells_past_the_limit_are_refused_and_an_interrupt_frees_the_room(limit):
    router, _, page = setting(**limit)
    lose_pod(router)
    router.set_mode(Mode.HOLD)
    for _ in range(2):
        cells = [page.send(code="x" * MIB) for _ in range(4)]
        assert [await page.text(cell) for cell in cells] == [[], [], [], [notices.TOO_MUCH_WAITING.text]]
        router.interrupt()
    assert len(await page.received("execute_reply")) == 8


@pytest.mark.parametrize("limit", [{"max_waiting_messages": 3}, {"max_waiting_size": 2 * MIB}])
async def test_cells_behind_a_command_count_against_the_limit_too(limit):
    _, pod, page = setting(**limit)
    cells = [page.send(code=code) for code in ("%kernel", *["x" * MIB] * 3)]
    assert ([await page.text(cell) for cell in cells], pod.got) == ([[], [], [], [notices.TOO_MUCH_WAITING.text]], [])


async def test_requests_that_are_never_answered_are_kept_small_and_only_the_newest():
    router, _, page = setting(max_waiting_messages=5)
    for _ in range(20):
        page.send("ignored_request", bulk="x" * MIB, command="y" * MIB)
    kept = router._traffic.sent.unfinished()
    assert (len(kept), max(len(repr(each)) for each in kept) < 1000) == (5, True)


async def test_the_work_for_a_message_does_not_grow_with_those_that_wait():
    def steps_for_one_more(page):
        steps = []
        sys.settrace(lambda *_: steps.append(1) or sys.gettrace())
        try:
            page.send()
        finally:
            sys.settrace(None)
        return len(steps)

    _, _, page = setting()
    page.send("kernel_info_request"), page.send()
    few = steps_for_one_more(page)
    for _ in range(1000):
        page.send("kernel_info_request"), page.send()
    assert steps_for_one_more(page) < 1.2 * few


async def test_a_long_queue_is_released_in_slices_and_in_order():
    router, _, page = setting()
    lose_pod(router)
    router.set_mode(Mode.HOLD)
    sent = [page.send() for _ in range(450)]
    pod = Pod(router)
    assert 0 < len(pod.got) < 450
    sent.append(page.send())
    await page.received()
    assert pod.got == sent


async def test_a_page_that_stops_reading_loses_output_with_a_word_and_holds_up_nobody():
    router, pod, slow = setting(reads=False, max_output_backlog=MIB)
    quick = Page(router, "quick")
    cell = slow.send()
    for _ in range(50):
        pod.say(cell, "stream", text="x" * 100_000)
        await quick.received()
    pod.finish(cell)
    slow.reads = True
    slow.written.set_result(None)
    *outputs, line = await slow.text(cell)
    assert line.startswith(f"{50 - len(outputs)} outputs (")
    assert (len(outputs), len(await quick.text(cell)), len(await slow.received("execute_reply"))) == (11, 50, 1)


async def test_a_page_for_which_not_even_replies_fit_is_disconnected():
    _, pod, page = setting(reads=False, max_output_backlog=MIB, max_output_size=MIB, max_offline_output=MIB)
    for _ in range(20):
        pod.finish(page.send("history_request"), history="x" * MIB)
    assert not page.is_open


async def test_what_fits_is_kept_for_a_closed_websocket_and_is_replayed_in_batches():
    router, pod, page = setting(max_offline_output=4 * MIB)
    cell = page.send()
    router.leave(page)
    for text in [*map(str, range(500)), "x" * 9 * MIB, "last"]:
        pod.say(cell, "stream", text=text)
    back = Page(router)
    *first, line, last = await back.text(cell)
    assert (first, last) == (list(map(str, range(500))), "last")
    assert line.startswith("An output of 9.0Mi was dropped while this notebook was disconnected")
    assert max(map(len, back.batches)) < 200


async def test_websockets_past_the_limit_have_no_room_unless_they_replace_one():
    router, _, _ = setting(max_connections=1)
    assert (router.has_room_for("page"), router.has_room_for("another")) == (True, False)


@pytest.mark.parametrize("kind", ["comm_open", "complete_request", "debug_request"])
async def test_nothing_deep_that_a_client_sent_is_kept_to_be_written_again(kind):
    router, _, page = setting()
    deep = json.loads("[" * 500 + "]" * 500)
    content = {"command": "initialize", "comm_id": deep, "seq": deep, "arguments": deep}
    message = await wire.decode(json.dumps({"header": {"msg_type": kind}, "content": content}), None)
    router.receive(page, message)
    assert message.content == {"command": "initialize"}


@pytest.mark.parametrize("kind", ["error", "execute_result"])
async def test_a_full_offline_buffer_still_takes_a_cells_result_if_that_fits_the_reserve(kind):
    router, pod, page = setting(max_offline_output=MIB)
    cell = page.send()
    router.leave(page)
    for _ in range(1000):
        pod.say(cell, "stream", text="progress")
    for text in ("x" * 20 * MIB, "result" * 1000):
        pod.say(cell, kind, text=text)
    *_, line, result = await Page(router).received("stream", kind)
    assert result.field("text") == "result" * 1000
    assert "1Mi" not in line.field("text").partition("dropped")[2]  # far less was kept, since overhead counts


async def test_with_max_output_size_off_any_one_output_passes_and_replies_are_still_bounded():
    _, pod, page = setting(reads=False, max_output_backlog=MIB, max_output_size=0)
    pod.say(cell := page.send(), "stream", text="x" * 20 * MIB)
    pod.finish(cell)
    assert page.is_open
    for _ in range(20):
        pod.finish(page.send("history_request"), history="x" * MIB)
    assert not page.is_open


async def test_cells_of_two_pages_that_share_an_id_each_get_their_reply():
    router, pod, page = setting()
    pages = [page, Page(router, "other")]
    for cell in [each.send(header={"msg_id": "1"}) for each in pages]:
        pod.finish(cell)
    assert [len(await each.received("execute_reply")) for each in pages] == [1, 1]


@pytest.mark.parametrize("mode", [Mode.HOLD, Mode.FORWARD])
async def test_a_cell_that_cannot_be_sent_is_ended_and_the_next_is_sent(mode, monkeypatch):
    monkeypatch.setattr("eg_proxies.messaging.router.log_unexpected", logged := Mock())
    router, pod, page = setting()
    pod.send = Mock(side_effect=[OSError("Too many open files"), None])
    router.set_mode(mode)
    failed, sent = page.send(), page.send()
    router.set_mode(Mode.FORWARD)
    pod.finish(sent)
    assert (await page.text(failed), logged.call_count) == ([notices.NOT_SENT.text], 1)
    assert (pod.send.call_count, len(await page.received("execute_reply")), router.demand.busy) == (2, 2, False)


@pytest.mark.parametrize(("goes_idle", "silent", "lines"), [(True, False, 0), (False, False, 1), (False, True, 0)])
async def test_a_cell_that_exits_and_never_goes_idle_is_told_that_output_may_be_missing(goes_idle, silent, lines):
    router, pod, page = setting()
    pod.begin(cell := page.send(silent=silent))
    pod.say(cell, "execute_reply", "shell", payload=[{"source": "ask_exit"}])
    if goes_idle:
        pod.say(cell, "status", execution_state="idle")
    assert (router.demand.asked_to_exit, router.demand.exiting_cell is None) == (True, goes_idle)
    lose_pod(router, notices.ASKED_TO_EXIT)
    assert (await page.text(cell)).count(notices.OUTPUT_CUT_SHORT.text + "\n") == lines
