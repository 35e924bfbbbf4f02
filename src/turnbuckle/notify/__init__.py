"""Notifies people and other systems when a call waits, is answered or is in doubt, or a turn ends.

Whichever process writes a session also writes these events to the store's outbox, in the same commit. A
`Notifier` takes them from there to each `Webhook` and `Slack` channel, at least once.
"""

from turnbuckle.notify._notifier import Destination, Notifier, Undelivered
from turnbuckle.notify._slack import Slack
from turnbuckle.notify._webhook import Webhook

__all__ = ["Destination", "Notifier", "Slack", "Undelivered", "Webhook"]
