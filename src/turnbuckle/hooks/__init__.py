"""The table of hook points, and the one compiler that turns hooks into chains."""
