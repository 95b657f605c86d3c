"""The Hydra configs."""

from headrace.imports import application

application.share_name(__name__)
