"""Kubernetes and Kubeflow: one main object, which owns the code, the secrets and the pods."""
