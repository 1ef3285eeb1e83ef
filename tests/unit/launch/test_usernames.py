"""What a gateway that cannot tell its users apart refuses to give by a username."""

import pytest

from eg_proxies.config.precedence import resolve
from eg_proxies.launch.usernames import check_proven
from eg_proxies.model.errors import Refusal

ONLY_TEXT = """\
# for {{ kernel_username }}
kind: Pod
metadata:
  labels:
    app: kernel
    {% if kernel_username %}
    user: "{{ kernel_username }}"
    {% endif %}
  annotations: {owner: "{{ kernel_username }}"}
spec:
  containers:
    - env:
        - name: USER
          value: "{{ kernel_username }}"
"""
CLAIM = "spark.kubernetes.driver.volumes.persistentVolumeClaim.a.options.claimName"


@pytest.mark.parametrize(
    ("settings", "env", "more", "what"),
    [
        ({"home_size": "1Gi"}, {}, "", "home_size"),
        ({"namespace": "of-{user}"}, {}, "", "namespace"),
        ({"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "{user}"}}]}, {}, "", "volumes"),
        ({"env_from": [{"secretRef": {"name": "{user}"}}]}, {}, "", "env_from"),
        ({}, {"KERNEL_NAMESPACE": "of-${KERNEL_USERNAME}"}, "", "KERNEL_NAMESPACE"),
        ({}, {"KERNEL_VOLUME_MOUNTS": "[{name: a, subPath: $KERNEL_USERNAME}]"}, "", "KERNEL_VOLUME_MOUNTS"),
        ({}, {"SPARK_OPTS": f"--conf {CLAIM}=${{KERNEL_USERNAME}}"}, "", "SPARK_OPTS"),
        ({}, {}, "  volumes:\n    - nfs: {path: '/home/{{ kernel_username }}'}\n", "kernel-pod.yaml.j2"),
    ],
)
def test_what_is_found_by_a_name_is_refused_and_a_name_as_text_is_not(tmp_path, settings, env, more, what):
    template, as_text = tmp_path / "kernel-pod.yaml.j2", {"SPARK_OPTS": "--name ${KERNEL_USERNAME}-${KERNEL_ID}"}
    template.write_text(ONLY_TEXT)
    check_proven(resolve({}, {}, {}).kernel, as_text, template)
    template.write_text(ONLY_TEXT + more)
    with pytest.raises(Refusal, match=f"in {what}, .*EG_PROXIES_USER_SIGNING_KEY.*EG_PROXIES_TRUST_CLIENTS"):
        check_proven(resolve(settings, {}, {}).checked().kernel, as_text | env, template)
