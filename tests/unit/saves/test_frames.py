import subprocess
import sys

# In a process of its own, since pytest's timeout has the timer in this one.
UNDER_A_TIMER = """
import signal, socket
from eg_proxies.in_kernel.frames import Channel
ours, theirs = socket.socketpair()
channel, answers = Channel(ours), []
signal.signal(signal.SIGALRM, lambda *_: answers.append(channel.is_closed()))
signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
while len(answers) < 1000:
    assert not channel.is_closed()
signal.setitimer(signal.ITIMER_REAL, 0)
theirs.close()
print(any(answers), channel.is_closed())
"""


def test_the_watchdogs_timer_may_interrupt_a_look_at_the_connection_with_another():
    done = subprocess.run([sys.executable, "-c", UNDER_A_TIMER], capture_output=True, text=True, check=False)
    assert (done.stderr, done.stdout) == ("", "False True\n")
