"""Importing this patches MMDetection. In a config: `custom_imports = dict(imports=["fastdet.integrations.mmdet"])`."""

from fastdet.integrations.patching import patch

PATCH = patch("mmdet")
