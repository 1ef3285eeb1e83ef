import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eg_proxies.manifests.templates import MAX_MANIFEST, NAME, find_template, render

from ..builders import IMAGE, LAUNCH, refusal

FIRST = "jo-111111111111"
POD = """\
kind: Pod
spec:
  containers:
  - image: {{ kernel_image | yaml_safe }}
"""
TEXTS = ["$(HOME)", "a: b", "{{ 7*7 }}", "A\nextra: true", "'\"\\", "x # y", "-", "@jo", "Дарья \U0001f600", " a "]


@pytest.fixture
def rendered(tmp_path):
    def rendered(source, **env):
        (tmp_path / NAME).write_bytes(source if isinstance(source, bytes) else source.encode())
        return render(tmp_path / NAME, LAUNCH | env, FIRST)

    return rendered


def test_a_template_is_found_beside_the_kernelspec_or_in_its_scripts(tmp_path):
    assert find_template(tmp_path) is None
    (tmp_path / "scripts").mkdir()
    for path in (tmp_path / "scripts" / NAME, tmp_path / NAME):
        path.touch()
        assert find_template(tmp_path) == path


@pytest.mark.parametrize("source", [POD, "\ufeff" + POD, POD.replace("\n", "\r\n"), f"---\n{POD}---\n# nothing\n"])
def test_however_the_file_was_saved(rendered, source):
    assert rendered(source) == [{"kind": "Pod", "spec": {"containers": [{"image": IMAGE}]}}]


@pytest.mark.parametrize("text", [*TEXTS, "yes", "1e3", "42", ""])
@pytest.mark.parametrize(
    "line", ["tag: {{ kernel_tag | yaml_safe }}", "tag: {{ kernel_tag | tojson }}", 'tag: "{{ kernel_tag }}"']
)
def test_quoted_text_stays_text(rendered, line, text):
    assert rendered(POD + line, KERNEL_TAG=text) == [rendered(POD)[0] | {"tag": text}]


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize(
    ("line", "change"),
    [
        ("tag: {{ kernel_tag }}", str),
        ("tag: '{{ kernel_tag | lower }}'", str.lower),
        ("tag: x-{{ kernel_tag.replace('a', 'b') }}", lambda text: "x-" + text.replace("a", "b")),
        ("tag: {{ kernel_volumes[0].name }}", str),
        ("tag: {{ kernel_volumes }}", lambda text: [{"name": text}]),
        ("{% macro tag(text) %}tag: {{ text }}{% endmacro %}{{ tag(kernel_tag) }}", str),
        ("{% set line %}tag: {{ kernel_tag | yaml_safe }}{% endset %}{{ line | indent(2) | trim }}", str),
        ("{% set name %}x-{{ kernel_tag }}{% endset %}tag: {{ name | yaml_safe }}", "x-{}".format),
    ],
)
def test_text_stays_text_where_a_template_forgets_the_filter(rendered, line, change, text):
    [pod] = rendered(POD + line, KERNEL_TAG=text, KERNEL_VOLUMES=json.dumps([{"name": text}]))
    assert (pod.keys(), pod["tag"]) == ({"kind", "spec", "tag"}, change(text))


@settings(max_examples=50)
@given(text=st.text())
def test_any_text_stays_text(rendered, text):
    [pod] = rendered(POD + 'a: {{ kernel_tag | yaml_safe }}\nb: "{{ kernel_tag }}"', KERNEL_TAG=text)
    assert (pod["a"], pod["b"]) == (text, text)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("{{ kernel_uid }}", 1000),
        ("{{ kernel_uid | int + 1 }}", 1001),
        ("{{ kernel_missing | yaml_safe }}", None),
        ("{{ kernel_missing | default('{a: b}') }}", {"a": "b"}),
        ("{{ api_token is defined }}", False),
        ("2025-01-02", "2025-01-02"),
        ("|\n  {{ {'user': kernel_username} | tojson }}", '{"user": "jo"}'),
        ("\n  {% for volume in kernel_volumes %}\n- {{ volume | yaml_safe }}\n  {% endfor %}", [{"name": "d"}]),
    ],
)
def test_a_template_means_what_it_does_under_the_gateways_launcher(rendered, line, value):
    assert rendered(f"{POD}value: {line}", KERNEL_VOLUMES="[{name: d}]", API_TOKEN="x")[0]["value"] == value


def test_a_claim_keeps_its_first_name_and_a_secret_follows_the_pod(rendered):
    source = """\
  volumes:
  - persistentVolumeClaim: {claimName: {{ kernel_pod_name }}-data}
  - secret: {secretName: {{ kernel_pod_name }}}
---
{kind: PersistentVolumeClaim, metadata: {name: {{ kernel_pod_name }}-data}}
---
{kind: Secret, metadata: {name: {{ kernel_pod_name }}}}
"""
    pod, claim, secret = rendered(POD + source)
    claimed, mounted = pod["spec"]["volumes"]
    assert claim["metadata"]["name"] == claimed["persistentVolumeClaim"]["claimName"] == f"{FIRST}-data"
    assert secret["metadata"]["name"] == mounted["secret"]["secretName"] == LAUNCH["KERNEL_POD_NAME"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "no Pod"),
        ("kind: Pod", "no Pod with a container"),
        ("{kind: Pod, spec: {containers: {image: x}}}", "spec.containers"),
        (POD + "    env: {A: b}", "spec.containers[0].env"),
        (POD + "    env: [{value: b}]", "spec.containers[0].env"),
        (POD + "    env: [{name: [a]}]", "spec.containers[0].env must have a name"),
        (POD + "    resources: {limits: 2Gi}", "the Pod's spec.containers[0].resources.limits must be a mapping"),
        (POD + "    resources: [2Gi]", "spec.containers[0].resources must"),
        (POD + "  volumes: [null]", "spec.volumes"),
        (POD + "  tolerations: {key: gpu}", "spec.tolerations must be a list"),
        (POD + "  nodeSelector: pool=spot", "spec.nodeSelector must"),
        (POD + "metadata: {labels: [a]}", "Pod's metadata.labels must"),
        (POD + "---\n{kind: Secret, metadata: {name: a, annotations: b}}", "Secret's metadata.annotations"),
        (f"{POD}---\n{POD}", "2 of kind 'Pod'"),
        (POD + "---\nkind: Deployment", "kind 'Deployment'"),
        (POD + "---\nkind: Secret", "Secret has no metadata.name"),
        (POD + "---\n- a", "no kind"),
        (POD + "{% if %}", "line 5"),
        (POD + "{{ kernel_id | b64encode }}", "b64encode"),
        (POD + "{{ kernel_missing.a }}", "kernel_missing"),
        (POD + "a: {{ kernel_uid + 1 }}", "cannot be rendered"),
        (POD + "a: &a [*a]", "cannot be rendered"),
        (POD + "{% include 'gone.j2' %}", "gone.j2"),
        (POD + "a: {{ kernel_token }}: b", "invalid YAML at line 5"),
        (POD + "a: !!int {{ kernel_token }}", "cannot be rendered"),
        (POD + f"{{% for _ in range({MAX_MANIFEST}) %}}#{{% endfor %}}", f"more than {MAX_MANIFEST}"),
        (POD.encode("utf-16"), "utf-8"),
    ],
)
def test_a_broken_template_is_refused_with_the_cause_and_no_secret(rendered, source, cause):
    message = str(refusal(rendered, source, KERNEL_TOKEN="hunter2222"))
    assert message.startswith(NAME)
    assert cause in message
    assert "hunter2222" not in message
