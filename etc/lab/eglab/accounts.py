"""Service accounts that hold the stock chart's rights, one per gateway, so its API calls can be told apart."""

import shutil
import subprocess
import uuid
from pathlib import Path

import yaml

from . import kube
from .paths import REPO
from .waiting import until

_RENDER_ROLE = ["helm", "template", "etc/helm/eg-proxies", "--set", "claim.create=false,secret.create=false"]


class Account:
    """Keeps in `folder` what Kubernetes would mount in the gateway's pod. `only_in` confines it to a namespace."""

    def __init__(self, folder: Path, only_in: str | None = None) -> None:
        self.name = f"gateway-{uuid.uuid4().hex[:8]}"
        self.namespace = only_in or kube.GATEWAY_NAMESPACE
        self.user = f"system:serviceaccount:{self.namespace}:{self.name}"
        self.folder = folder
        self._only_in = only_in
        self._binding = "RoleBinding" if only_in else "ClusterRoleBinding"
        self._secret: str | None = None
        metadata = {"name": self.name, "namespace": self.namespace}
        kube.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
        kube.create(
            {
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": self._binding,
                "metadata": {"name": self.name, "namespace": only_in},
                "roleRef": {"kind": "ClusterRole", "name": kube.GATEWAY_ROLE},
                "subjects": [{"kind": "ServiceAccount", **metadata}],
            }
        )
        folder.mkdir()
        shutil.copy(kube.CERTIFICATE, folder / "ca.crt")
        (folder / "namespace").write_text(self.namespace)
        self.rotate()
        until(lambda: self._accepts((folder / "token").read_text()), what=f"the rights of {self.name}")

    def rotate(self, revoke: bool = False) -> None:
        """Replace the token file. With `revoke`, return once the API server refuses the old token."""
        old_secret, file = self._secret, self.folder / "token"
        old_token = file.read_text() if old_secret else ""
        # A token that is bound to an object dies with it.
        metadata = {"generateName": f"{self.name}-", "namespace": self.namespace, "labels": {"account": self.name}}
        self._secret = kube.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})["metadata"]["name"]
        bound = {"apiVersion": "v1", "kind": "Secret", "name": self._secret}
        issued = kube.request(
            "POST",
            kube.path("serviceaccounts", self.name, self.namespace) + "/token",
            json={"spec": {"expirationSeconds": 7 * 86400, "boundObjectRef": bound}},
        )
        (self.folder / "next").write_text(issued.json()["status"]["token"])
        (self.folder / "next").replace(file)
        if revoke and old_secret:
            kube.delete("secrets", old_secret, self.namespace)
            until(lambda: not self._accepts(old_token), what="the old token to be refused", every=0.5)

    def grant_optional_role(self) -> None:
        """The role and the binding that the project ships, for this account."""
        role, binding = yaml.safe_load_all(subprocess.check_output(_RENDER_ROLE, cwd=REPO))
        kube.apply(role)
        subject = binding["subjects"][0] | {"name": self.name, "namespace": self.namespace}
        kube.create(binding | {"metadata": {"name": f"{self.name}-optional"}, "subjects": [subject]})
        token = (self.folder / "token").read_text()
        until(lambda: self._accepts(token, verb="patch", subresource="resize"), what="the optional role")

    def _accepts(self, token: str, **asked: str) -> bool:
        # A review, unlike a real call, does not show in the audit log as the gateway's work on pods.
        attributes = {"verb": "list", "resource": "pods", "namespace": self.namespace} | asked
        review = {"spec": {"resourceAttributes": attributes}}
        headers = {"Authorization": f"Bearer {token}"}
        try:
            reply = kube.request("POST", kube.path("selfsubjectaccessreviews"), json=review, headers=headers)
        except kube.ApiError as error:
            if error.status != 401:
                raise
            return False
        return bool(reply.json()["status"]["allowed"])

    def remove(self) -> None:
        kube.delete(self._binding, self.name, self._only_in)
        kube.delete("clusterrolebindings", f"{self.name}-optional")
        kube.delete("serviceaccounts", self.name, self.namespace)
        for secret in kube.items("secrets", self.namespace, f"account={self.name}"):
            kube.delete("secrets", secret["metadata"]["name"], self.namespace)
