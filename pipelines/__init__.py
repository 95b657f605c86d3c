"""The Ray Data pipelines, which run the library's batch builder on an actor pool."""

from headrace.imports import application

application.share_name(__name__)
