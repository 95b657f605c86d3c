"""Keeps the libraries in a process that builds batches from starting a thread for each core."""

import os
import sys


def limit_library_threads(threads: int) -> None:
    import cv2  # imported late, since processes that only route batches import this module too

    os.environ["OMP_NUM_THREADS"] = str(threads)  # for Torch, should a user's transform import it
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    cv2.setNumThreads(threads if threads > 1 else 0)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
