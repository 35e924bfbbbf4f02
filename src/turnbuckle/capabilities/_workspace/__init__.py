"""What an agent works with on this machine: files, the shell, and the sandboxes around it."""
