from headrace.fields.image import Image as ImageColumn  # noqa: F401
