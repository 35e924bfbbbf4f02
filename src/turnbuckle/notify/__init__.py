"""Telling people and other systems that a call waits, was answered or is in doubt, or that a turn ended.

Whichever process writes a session also writes these events to the store's outbox, in the same commit.
A `Notifier` takes them from there to each `Webhook` and `Slack` channel, at least once.
"""

from turnbuckle.notify._notifier import Destination, Notifier, Undelivered
from turnbuckle.notify._slack import Slack
from turnbuckle.notify._webhook import Webhook

__all__ = ["Destination", "Notifier", "Slack", "Undelivered", "Webhook"]
