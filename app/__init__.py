"""The commands: `headrace NAME`, or `python -m app.NAME`."""

from headrace.imports import application

if application.is_starting_a_command():
    application.claim_names()
application.share_name(__name__)
