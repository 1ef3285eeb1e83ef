"""EG's Spark run.sh and its Scala image pass some variables to `eval`. Refuse what a shell would act on."""

import re
from collections.abc import Mapping

from eg_proxies.manifests.spark import is_spark
from eg_proxies.model.errors import Refusal, quoted

_METACHARACTER = re.compile(r"""[\s;&|<>()$`\\"'#~!*?\[\]{}]""")
_OPTION_LISTS = ("KERNEL_EXTRA_SPARK_OPTS",)
_IN_SCALA_IMAGE = ("KERNEL_USERNAME", "KERNEL_LAUNCHERS_DIR", "KERNEL_SPARK_CONTEXT_INIT_MODE")
_IN_RUN_SCRIPT = ("KERNEL_USERNAME", "KERNEL_LAUNCHERS_DIR", *_OPTION_LISTS)


def check_evaluated(request: Mapping[str, str], spec_env: Mapping[str, str], language: str) -> None:
    """`request` holds the user's variables only: the kernelspec's author may write what they like."""
    evaluated: dict[str, str] = {}
    if request.get("KERNEL_LANGUAGE", language).lower() == "scala":
        evaluated |= dict.fromkeys(_IN_SCALA_IMAGE, "Scala image")
    if is_spark(spec_env):
        options = " ".join(value for name, value in spec_env.items() if "_OPTS" in name)
        evaluated |= dict.fromkeys((*_IN_RUN_SCRIPT, *re.findall(r"\$\{?(\w+)", options)), "Spark launch script")
    for name, where in evaluated.items():
        value = request.get(name, "")
        if found := _METACHARACTER.search(value.replace(" ", "") if name in _OPTION_LISTS else value):
            raise Refusal(
                f"{name} holds the shell metacharacter {quoted(found[0])}, "
                f"which Enterprise Gateway's {where} would evaluate. Leave it out."
            )
