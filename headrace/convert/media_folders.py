"""Reads a folder of sounds or of videos, which is laid out as one of images is."""

from typing import NamedTuple

from headrace.convert.class_folders import read_class_folders
from headrace.convert.folder import Folder
from headrace.convert.layouts import table_about_files
from headrace.convert.rows import Rows
from headrace.errors import HeadraceError


class Medium(NamedTuple):
    noun: str
    suffixes: tuple[str, ...]
    unreadable: tuple[str, ...]  # the suffixes of files that its field cannot decode
    convert_to: str


# By their `pack.format`, which is also the name of their column.
MEDIA = {
    "audio": Medium(
        "sound",
        (".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".sph"),
        (".m4a", ".aac", ".wma", ".amr", ".au", ".caf"),
        "FLAC or WAV",
    ),
    "video": Medium(
        "video",
        (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".3gp"),
        (".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".mts", ".ogv"),
        "MP4",
    ),
}


def medium_of(folder: Folder) -> str | None:
    """The key in `MEDIA` of what most of a folder's files are, or None if that is images. A few may be covers."""
    counts = {name: len(folder.ending_in(*own.suffixes, *own.unreadable)) for name, own in MEDIA.items()}
    commonest = max(counts, key=counts.__getitem__)
    return commonest if counts[commonest] > len(folder.images) else None


def read_media_folder(folder: Folder, name: str, *, is_chosen: bool) -> Rows:
    """Returns a row for each file, as `read_class_folders` does. `is_chosen` tells that `pack.format` is set."""
    medium = MEDIA[name]
    files = folder.ending_in(*medium.suffixes)
    folder.refuse_unreadable(files, medium.unreadable, medium.convert_to)
    if not files:
        raise HeadraceError(f"pack.source={folder.root} holds no {medium.noun}s: no {', '.join(medium.suffixes)}.")
    if not is_chosen and (unread := table_about_files(folder, files)):
        raise HeadraceError(
            f"pack.source={folder.root} holds {unread}, which would go unread. Give such a file, in CSV or JSON Lines, "
            f"as pack.source, with its column of paths as data.columns.image. Or set pack.format={name} to pack the "
            "folder without it."
        )
    return read_class_folders(folder, list(files), medium.noun, name, is_chosen=is_chosen)._replace(column=name)
