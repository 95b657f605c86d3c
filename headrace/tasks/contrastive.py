"""Several views of each image, from one decode: `view_0`, `view_1` and so on (uint8, N×H×W×3), each of its own size."""

from collections.abc import Mapping
from typing import Any

from headrace.config.targets import as_plain, code_digests
from headrace.errors import HeadraceError
from headrace.images.column import ImageColumn
from headrace.images.ops import TransformError
from headrace.images.shared_decode import make_views
from headrace.order.draws import Keys
from headrace.samples.base import Context, Cost, Made, RowFailure
from headrace.samples.rows import Rows
from headrace.tasks.on_images import OnImages


class Contrastive(OnImages):
    """`views` lists each view's transforms, or counts the views of `augment`. Validation makes the same ones."""

    padding: Mapping[str, Any] = {"view_0": 0, "view_1": 0}

    def __init__(self, context: Context) -> None:
        settings = context.settings
        if settings.loader.decode == "device":
            raise HeadraceError("loader.decode=device makes one view of an image. Set loader.decode=actors.")
        self._views = settings.views
        if isinstance(self._views, int):
            lists = [("augment", settings.augment)] * self._views
        else:
            lists = [(f"views.{number}", own) for number, own in enumerate(self._views)]
        super().__init__(context, transforms=lists[0])
        self.views = [self.images, *(ImageColumn(context, transforms=own, sibling=self.images) for own in lists[1:])]
        if not context.training and len({view.normalize for view in self.views}) > 1:
            raise HeadraceError("The lists of views end with different Normalize steps. Give all the same one.")
        self.padding = {f"view_{number}": 0 for number in range(len(lists))}
        self.cost = Cost(*map(sum, zip(*(view.cost for view in self.views), strict=True)))
        self.gil_share = max(view.gil_share for view in self.views)

    def make(self, rows: Rows, keys: Keys) -> Made:
        augmenters, sizes = [view.augmenter for view in self.views], [view.size for view in self.views]
        try:
            images, bad = make_views(augmenters, sizes, self.images.cells(rows), keys)
        except TransformError as error:
            raise RowFailure(error.place, "augment" if isinstance(self._views, int) else "views", str(error)) from error
        return Made(dict(zip(self.padding, images, strict=True)), bad)

    def recipe(self) -> dict[str, Any]:
        code = {f"the code of {name}": digest for name, digest in code_digests(self._views, "views").items()}
        return super().recipe() | {"views": self._views} | code

    def facts(self) -> dict[str, Any]:
        sizes = {name: list(view.size) for name, view in zip(self.padding, self.views, strict=True)}
        lists = [as_plain(view.transforms) for view in self.views]
        return super().facts() | {"views": sizes} | ({} if None in lists else {"view_transforms": lists})
