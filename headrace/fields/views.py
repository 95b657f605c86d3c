"""The field of several views of each image, for contrastive learning."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from headrace.config.targets import as_plain
from headrace.errors import HeadraceError
from headrace.fields.base import derived, found, setting
from headrace.fields.image import Image
from headrace.images.augment import runs
from headrace.images.live import as_targets
from headrace.images.views import SharedDecoder
from headrace.order.draws import Keys, derive
from headrace.samples import buffers
from headrace.samples.base import Cost, Made, SplitTable
from headrace.samples.rows import Rows

_HELD_PIXELS = 2**22  # of the decoded images that wait for their next view


@dataclass(frozen=True, kw_only=True)
class Views(Image):
    """Makes `view_0`, `view_1` and so on (uint8, N×H×W×3), each of its own size, from one decode.

    `views` lists each view's transforms, or counts the views of `augment`. Validation makes the same ones.
    """

    views: Any = setting("views", refusal="has no effect with {task}. Set task=contrastive, or leave it out.")
    val_augment: Any = setting("val_augment")  # for the saved model's own preprocessing
    each: tuple["Views", ...] = found(())

    is_thread_safe = Image.is_thread_safe

    def open(self, table: SplitTable, training: Self | None) -> Self:
        if self.decode == "device":
            raise HeadraceError("loader.decode=device makes one view of an image. Set loader.decode=actors.")
        field = self.with_cells(table, training)
        if isinstance(self.views, int):
            lists = [("augment", field.augment)] * self.views
        else:
            field = replace(field, views=tuple(tuple(as_targets(own, "views")) for own in self.views))
            lists = [(f"views.{number}", own) for number, own in enumerate(field.views)]
        each = tuple(field.with_transforms(table, *own) for own in lists)
        if table.image_size:  # which is the first view's, and the others keep their proportion to that
            sizes = [np.rint(np.divide(view.size, each[0].size) * table.image_size).astype(int) for view in each]
            triples = zip(each, lists, sizes, strict=True)
            each = tuple(view.at_size(table, key, (int(size[0]), int(size[1]))) for view, (key, _), size in triples)
        each = tuple(view.with_validation(training) for view in each)
        if len({view.normalize for view in each}) > 1:
            raise HeadraceError("The lists of views end with different Normalize steps. Give all the same one.")
        if not table.image_size:
            field.check_given_size([view.size for view in each])
        stored_size = max(view.snapshot_size or 0 for view in each) or None
        return replace(each[0], each=each, augmenters=[view.augmenter for view in each], snapshot_size=stored_size)

    @derived
    def padding(self) -> dict[str, Any]:
        return {self.own(f"view_{number}"): 0 for number in range(len(self.each) or 2)}

    @derived
    def cost(self) -> Cost:
        alone = [super(Views, view).cost for view in self.each]
        return Cost(*map(sum, zip(*alone, strict=True)))

    def make(self, rows: Rows, keys: Keys) -> Made:  # type: ignore[override]
        """Each view has draws of its own. A row that is bad in one view is bad in all."""
        outs = [buffers.empty((len(rows), *view.size, 3), np.uint8) for view in self.each]
        if images := self.augmenter.open(self.cells(rows)):
            drawn = [augmenter.draw(images, derive(keys, "view", n)) for n, augmenter in enumerate(self.augmenters)]
            decoder = SharedDecoder(drawn, outs)
            most = np.where(decoder.is_rendered, len(images), _HELD_PIXELS // int(images.sizes.prod(axis=1).mean()))
            for part in runs(slice(0, len(images)), np.diff(decoder.is_rendered), most.item):
                for augmenter, views, out in zip(self.augmenters, drawn, outs, strict=True):
                    views.shared = decoder
                    augmenter.fill(out, views, part)
                decoder.held.clear()
        for out in outs:
            out[list(images.bad)] = 0
        return Made(dict(zip(self.padding, outs, strict=True)), images.bad)

    def facts(self) -> dict[str, Any]:
        sizes = {name: list(view.size) for name, view in zip(self.padding, self.each, strict=True)}
        lists = [as_plain(view.transforms) for view in self.each]
        return super().facts() | {"views": sizes} | ({} if None in lists else {"view_transforms": lists})
