"""The host: the one place where model requests, tool calls, hooks, policy and the journal meet."""
