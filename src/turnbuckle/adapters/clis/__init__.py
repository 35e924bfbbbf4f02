"""The gate as a hook of Claude Code, Codex and Gemini CLI.

A CLI starts its hook anew before and after each tool call, and loading the gate takes several times longer
than a call may. So the hook is `hook_client`, which only passes the event to a process that stays
(`_resident`). There `_dialects` reads the event, `_tools` says what its tool does, and `_hook` asks
the gate.
"""
