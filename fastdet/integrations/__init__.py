"""Patches for other people's trainers, one file a framework. See `fastdet.patch`."""
