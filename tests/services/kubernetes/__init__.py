"""Tests on a real control plane. This file keeps an installed Kubernetes client from hiding the folder."""
