"""Safetensors files, for `pull` and `serve`. Importing these modules needs that extra."""
