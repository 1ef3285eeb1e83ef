"""Makes sure that SIGTERM stops the gateway, whenever it arrives."""

import asyncio
import signal


def handle_sigterm_on_loop(app: object) -> None:
    """Runs the application's handler between two callbacks. Call it once the loop runs, when EG has set that handler.

    EG's handler logs before it stops the loop. Inside another write to the log, that raises, and the signal is lost.
    """
    stock, loop = signal.getsignal(signal.SIGTERM), asyncio.get_running_loop()
    if callable(stock) and getattr(stock, "__self__", None) is app:  # a program that embeds EG keeps its own
        # This only makes the signal wake an idle loop. asyncio drops a signal while its wake-up socket is full,
        # as after a burst of pod events, so the handler is not left to it.
        loop.add_signal_handler(signal.SIGTERM, lambda: None)
        signal.signal(signal.SIGTERM, lambda number, _: loop.call_soon_threadsafe(stock, number, None))
