"""The changelog's upgrade steps for the scripts and configs of commit 64f3a64: each text, and what replaces it."""

STEPS = {
    "from app.config import load_pipeline": "import headrace",
    "load_pipeline(": "headrace.load(*",
    "pipelines.core.draws": "headrace",
    "pipelines.core.errors": "headrace",
    "pipelines.images.column": "headrace",
    "pipelines.tasks.base": "headrace",
    "pipelines.tasks.": "headrace.tasks.",
    "train.tasks.": "train.objectives.",
}


def upgraded(text):
    for old, new in STEPS.items():
        text = text.replace(old, new)
    return text
