"""What the written-out scenarios share."""

import inspect
from asyncio import sleep
from functools import wraps

from eg_proxies.runtime.listing import kernel_row

from .virtual_time import now
from .world import SHARED, run

HOUR = 3600
SLEEPY = {"cull_idle_timeout": HOUR, "cull_connected": True, "idle_action": "suspend"}


def scenario(**site):
    def decorate(story):
        @wraps(story)
        def test(**arguments):
            async def told(world):
                world.cluster.is_quick = True
                await story(world, **arguments)

            run(told, **site)

        test.__signature__ = inspect.Signature(list(inspect.signature(story).parameters.values())[1:])
        return test

    return decorate


async def opened(world, **settings):
    """A kernel on the first gateway, a notebook that has run a cell on it, and its pod."""
    kernel_id = await world.start(world.gateways[0], SHARED, **settings)
    notebook = world.open(world.gateways[0], kernel_id)
    notebook.run()
    await sleep(0.1)
    return notebook.kernel, notebook, world.cluster.live[kernel_id][0]


def banners(notebook):
    """Each text of the lines that the gateway rewrites in place, without its time. An empty one is a removal."""
    shown = (each for each in notebook.messages if each.kind.endswith("display_data"))
    return [each.field("data").get("text/plain", "").partition(": ")[2] for each in shown]


def rows(gateway):
    return [kernel_row(each, now()) for each in gateway.registry.kernels.values() if each.shown_state != "ended"]
