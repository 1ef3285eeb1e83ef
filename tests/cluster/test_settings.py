"""Settings that outlast a pod, in a real kernel. tests/unit/saves has each kind of them."""

import pytest
from eglab.kernelspecs import BARE_IMAGE, IPYKERNEL_7_IMAGE, SCIENCE_IMAGE
from eglab.scenes import sleep

STANDARD = """import decimal, logging, os, sys, time, warnings
decimal.getcontext().prec = 4; warnings.filterwarnings('error', 'mine'); sys.setrecursionlimit(4321)
os.environ['TZ'] = 'JST-9'; time.tzset()
logging.root.setLevel('INFO'); logging.root.addHandler(logging.FileHandler('/tmp/run.log', 'w')); logging.info('before')
%precision 1
class Loud:
    def __init__(self, stream): self.stream = stream
    def write(self, text): return self.stream.write(text.upper())
    def __getattr__(self, name): return getattr(self.stream, name)
sys.stdout = Loud(sys.stdout)
def on_wake(): print('connected')"""
SCIENCE = """%matplotlib inline
%config InlineBackend.figure_format = 'svg'
%load_ext autoreload
%autoreload 2
import numpy as np, pandas as pd, matplotlib.pyplot as plt, sklearn
open('helper.py', 'w').write('RATE = 1\\ndef fee(): return RATE')
import helper
helper.RATE = 2; np.seterr(all='raise'); np.set_printoptions(precision=1); plt.style.use('ggplot')
pd.options.display.float_format = '{:.0%}'.format; sklearn.set_config(transform_output='pandas')"""


def opened(gateway, code, image):
    kernel = gateway.start_kernel(gateway.spec("saving", image_name=image))
    notebook = gateway.notebook(kernel)
    assert not notebook.run(code).errors
    return kernel, notebook


@pytest.mark.parametrize("image", [BARE_IMAGE, IPYKERNEL_7_IMAGE])
def test_the_processs_settings_come_back_and_on_wake_speaks_under_the_cell(gateway, image):
    kernel, notebook = opened(gateway, STANDARD, image)
    for times in (1, 2):
        sleep(gateway, kernel, notebook)
        cell = notebook.run(f"""logging.info('after')
assert open('/tmp/run.log').read().split() == ['before', *['after'] * {times}] and len(logging.root.handlers) == 2
print(decimal.Decimal(1) / 3, warnings.filters[0][1].pattern, sys.getrecursionlimit(), time.tzname[0])""")
        assert (cell.errors, cell.text) == ([], "CONNECTED\n0.3333 MINE 4321 JST")
        assert "Not kept" not in cell.stderr


def test_the_options_of_libraries_come_back(gateway):
    kernel, notebook = opened(gateway, SCIENCE, SCIENCE_IMAGE)
    sleep(gateway, kernel, notebook)
    cell = notebook.run("""print(helper.fee(), np.geterr()['over'], np.array([.25]), pd.Series([.5]).to_string()[-3:])
print(sklearn.get_config()['transform_output'], plt.rcParams['axes.grid'])
print(*sorted(get_ipython().display_formatter.format(plt.figure().add_subplot().figure)[0]))
open('helper.py', 'w').write('RATE = 1\\ndef fee(): return "edited"'); plt.close()""")
    assert (cell.errors, cell.text) == ([], "2 raise [0.2] 50%\npandas True\nimage/svg+xml text/plain")
    assert ("Not kept" in cell.stderr, notebook.run("print(helper.fee())").text) == (False, "edited")


def test_the_gateways_requests_draw_nothing_from_the_notebooks_generator(gateway):
    kernel = gateway.start_kernel()
    notebook = gateway.notebook(kernel)
    notebook.run("import random; random.seed(1); get_ipython().kernel.kernel_info")
    assert notebook.run("random.random() == random.Random(1).random()").text == "True"
