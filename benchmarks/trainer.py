"""What a rank does with a batch, whichever loader made it: normalise it, and perhaps train on it."""

import warnings

import torch
from torch import distributed, nn
from torchvision.models import resnet18

from benchmarks.loaders.common import MEAN, STD
from headrace.loader.images import Normalizer
from train.objectives.detect import detector

_CLASSES = 91  # enough for every workload


class Trainer:
    def __init__(self, case, rank, meeting):
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        torch.set_num_threads(case.workers if case.model else 1)
        self.case, self.normalise = case, Normalizer(MEAN, STD)
        self.device = torch.device(f"cuda:{rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu")
        if not case.model:
            return
        if case.workload.kind == "boxes":
            from headrace.config.compose import load_settings

            facts = {"image_size": case.workload.size, "classes": range(_CLASSES), "mean": [0] * 3, "std": [1] * 3}
            self.model = detector(load_settings().model, facts).to(self.device)
        else:
            self.model = resnet18(num_classes=_CLASSES).to(self.device)
        if case.ranks > 1:
            distributed.init_process_group("gloo", meeting, world_size=case.ranks, rank=rank)
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def __call__(self, batch):
        tensor = lambda name: torch.as_tensor(batch[name]).to(self.device)  # noqa: E731
        images = tensor("image")
        images = self.normalise(images) if images.dtype == torch.uint8 else images
        if not self.case.model:
            return
        if "boxes" in batch:
            pairs = zip(tensor("boxes"), tensor("box_labels"), strict=True)
            targets = [{"boxes": boxes[labels >= 0], "labels": labels[labels >= 0]} for boxes, labels in pairs]
            loss = sum(self.model(list(images), targets).values())
        else:
            loss = nn.functional.cross_entropy(self.model(images), tensor("label"))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def all_agree(self, is_over):
        """Ranks that train together must stop at the same step."""
        votes = torch.tensor(int(is_over))
        if self.case.ranks > 1:
            distributed.all_reduce(votes)
        return votes.item() == self.case.ranks
