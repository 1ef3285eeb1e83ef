apiVersion: v2
name: eg-proxies
description: The volume claim, the secrets and the role that Enterprise Gateway's own chart lacks for eg-proxies
version: 0.1.0
kubeVersion: ">=1.24.0-0"
