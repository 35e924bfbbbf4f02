"""Capabilities for working on this machine: files, the shell, and the sandboxes around it."""
