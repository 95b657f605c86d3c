"""The function that `train.workflows.tune` imports."""

from headrace.config.section import Section

changed = Section.changed
