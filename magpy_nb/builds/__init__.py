"""Requests for compiled graphs in, functions out, each made once and with nobody waiting.

`compiler` holds the queue. Code comes from `disk_cache`, or else from the `worker`, a process that
`client` talks to and `watchdog` ends. No failure of theirs reaches the user's cell.
"""
