"""The figures of matplotlib and plotly, whose own pickles cut the links between their parts."""

from __future__ import annotations

import sys
from typing import Any

from eg_proxies.in_kernel.instances import PROTOCOL, Saving, reduce_bare
from eg_proxies.in_kernel.reasons import unsaveable

_WINDOWS = ("matplotlib.backend", "matplotlib._pylab_helpers", "matplotlib.pyplot", "matplotlib_inline", "ipympl")


def reduce_callbacks(registry: Any, saving: Saving) -> Any:
    """matplotlib drops most callbacks, such as the one by which a colour bar follows its image."""
    make, arguments, state = registry.__reduce_ex__(PROTOCOL)[:3]
    if "callbacks" not in state:  # before version 3.4
        return NotImplemented
    for signal, proxies in registry.callbacks.items():
        state["callbacks"][signal].update((key, each()) for key, each in proxies.items() if _is_wanted(each()))
    return make, arguments, state


def _is_wanted(callback: Any) -> bool:
    """Those of a window are not, since a new one connects its own."""
    owner = type(callback.__self__) if hasattr(callback, "__self__") else callback
    is_observer = getattr(callback, "__qualname__", "").startswith("Figure.add_axobserver")
    return callback is not None and not (is_observer or str(getattr(owner, "__module__", "")).startswith(_WINDOWS))


def reduce_figure(figure: Any, saving: Saving) -> Any:
    """One that is open in pyplot would come back with another number, and as the current figure."""
    make, arguments, state = figure.__reduce_ex__(PROTOCOL)[:3]
    if not state.pop("_restore_to_pylab", False):
        return make, arguments, state
    is_current = sys.modules["matplotlib._pylab_helpers"].Gcf.get_active() is figure.canvas.manager
    return make, arguments, (state, figure.canvas.manager.num, is_current), None, None, reopen_figure


def reopen_figure(figure: Any, state: tuple[dict[str, Any], int, bool]) -> None:
    from matplotlib import _pylab_helpers, pyplot

    own, number, is_current = state
    figure.__setstate__(own)
    number = max(pyplot.get_fignums()) + 1 if pyplot.fignum_exists(number) else number
    _pylab_helpers.Gcf._set_new_active_manager(
        pyplot._get_backend_mod().new_figure_manager_given_figure(number, figure)
    )
    _pylab_helpers.Gcf.figs.move_to_end(number, last=is_current)


def reduce_graph_object(value: Any, saving: Saving) -> Any:
    """plotly saves each object as its JSON, which parts a trace from its figure and turns arrays into text."""
    return NotImplemented if unsaveable(type(value)) else reduce_bare(value)
