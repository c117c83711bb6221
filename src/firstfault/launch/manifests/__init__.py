"""Reads the YAML files that describe a whole job: Kubernetes manifests and SkyPilot tasks."""
