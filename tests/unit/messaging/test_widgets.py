"""What a page is sent for widgets whose pod has gone."""

from eg_proxies.model.notice import Code

from .ends import Pod, lose_pod, setting

MOVE = {"method": "update", "state": {"value": 3}}


def opens(pod, cell, comm, **state):
    pod.say(cell, "comm_open", comm_id=comm, target_name="jupyter.widget", data={"state": state})


async def disabled(page):
    return [
        each.field("comm_id") for each in await page.received("comm_msg") if each.field("data")["state"]["disabled"]
    ]


async def test_the_open_controls_are_disabled_as_their_pod_ends_and_a_progress_bar_is_left_alone():
    router, pod, page = setting()
    pod.begin(cell := page.send())
    opens(pod, cell, "slider", disabled=False)
    opens(pod, cell, "closed", disabled=False)
    opens(pod, cell, "bar", value=1)
    pod.say(cell, "comm_close", comm_id="closed")
    pod.finish(cell)
    lose_pod(router)
    assert (await disabled(page), await page.codes()) == (["slider"], [])


async def test_a_page_that_uses_a_widget_of_a_sleeping_kernel_is_told():
    router, pod, page = setting()
    pod.finish(cell := page.send())
    lose_pod(router)
    page.send("comm_msg", comm_id="an extension's", data={"ping": 1})
    page.send("comm_msg", comm_id="slider", data=MOVE)
    assert (await disabled(page), await page.codes(cell)) == (["slider"], [Code.DEAD_WIDGET])


async def test_the_pod_is_asked_about_widgets_that_this_gateway_has_not_seen():
    router, _, page = setting()
    lose_pod(router)
    pod = Pod(router)
    pod.finish(cell := page.send())
    opens(pod, cell, "seen", disabled=False)
    for comm in ("seen", "unseen", "dead", "dead"):
        page.send("comm_msg", comm_id=comm, data=MOVE)
    await page.received()
    [question] = [each for each in pod.got if each.kind == "comm_info_request"]
    pod.finish(question, comms={"unseen": {}})
    assert (await disabled(page), (await page.codes(cell))[-1]) == (["dead"], Code.DEAD_WIDGET)
