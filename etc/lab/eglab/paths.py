"""Where the lab keeps things. `cluster` has the same two defaults."""

import os
from pathlib import Path

REPO = Path(__file__).resolve().parents[3]
TOOLS = Path(os.environ.get("LAB_TOOLS", "/var/tmp/eglab-tools"))
STATE = Path(os.environ.get("LAB_DIR", "/var/tmp/eglab"))

UPSTREAM = TOOLS / "enterprise-gateway"
JUPYTERLAB = TOOLS / "jupyterlab"
JUPYTERHUB = TOOLS / "jupyterhub"
CLIENTS = TOOLS / "clients"
OLDER_GATEWAY = TOOLS / "enterprise-gateway-3.2"  # for PYTHONPATH
LAST_RELEASE = TOOLS / "last-release"  # an environment, for `Gateway(venv=...)`
PYTHON_310 = TOOLS / "python-3.10"
OLDEST_IPYTHON = TOOLS / "ipython-oldest"
NEWEST_IPYTHON = TOOLS / "ipython-newest"
SCIENCE = TOOLS / "science"  # IPython with the libraries whose values a sleep must keep
SEAWEEDFS = TOOLS / "seaweedfs"
SPARK = TOOLS / "spark"
SPARK_HOME = "lib/python3.9/site-packages/pyspark"  # within SPARK

INSIDE = "LAB_NODE" in os.environ
