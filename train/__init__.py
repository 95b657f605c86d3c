"""Models, the training loop, checkpoints, and their launch on Ray Train."""

from headrace.imports import application

application.share_name(__name__)
