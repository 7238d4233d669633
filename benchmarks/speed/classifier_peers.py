"""The peers of the 2D systems, as a user would write them: a timm fine-tuning loop, and MONAI's DenseNet recipe.

python classifier_peers.py train PEER WEIGHTS --table CSV --splits JSON --seconds S --size H W
python classifier_peers.py predict PEER WEIGHTS --images DIR --out CSV --size H W

Both decode the training images once. The MedNIST recipe's Adam has a rate of 1e-5 at a batch of 300, which is far too
slow here, so its rate is raised. `train` prints the clock time and the held-out accuracy after each epoch.
"""

import argparse
import csv
import json
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE, PREDICTION_BATCH_SIZE = 32, 32
LEARNING_RATES = {"timm": 2e-3, "monai": 5e-4}


class ImageFiles(Dataset):
    def __init__(self, paths: list[Path], size: list[int]) -> None:
        self.paths, self.size = paths, size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        if (path := self.paths[index]).suffix == ".dcm":
            import pydicom

            image = Image.fromarray(pydicom.dcmread(path).pixel_array)
        else:
            image = Image.open(path)
            image = image.convert("L") if image.mode == "RGB" else image
        pixels = np.asarray(image.resize(self.size[::-1], Image.Resampling.BILINEAR), np.float32)
        return torch.from_numpy((pixels - pixels.min()) / (np.ptp(pixels) or 1))[None]


def build_network(peer: str, class_count: int, is_pretrained: bool) -> torch.nn.Module:
    if peer == "timm":
        import timm

        network = timm.create_model("resnet18.a1_in1k", is_pretrained, num_classes=class_count, in_chans=1)
    else:
        from monai.networks.nets import DenseNet121

        network = DenseNet121(spatial_dims=2, in_channels=1, out_channels=class_count)
    return network.to(memory_format=torch.channels_last)


def build_augmentation(peer: str):
    if peer == "timm":
        from torchvision.transforms import v2

        return v2.Compose([v2.RandomHorizontalFlip(), v2.RandomAffine(15, (0.05, 0.05), (0.9, 1.1))])
    from monai.transforms import Compose, RandFlip, RandRotate, RandZoom, ToTensor

    transforms = RandRotate(np.pi / 12, prob=0.5), RandFlip(0.5, spatial_axis=1), RandZoom(0.5, 0.9, 1.1)
    return Compose([*transforms, ToTensor(track_meta=False)]).set_random_state(0)


@torch.inference_mode()
def predict_batches(network: torch.nn.Module, batches) -> torch.Tensor:
    return torch.cat([network.eval()(4 * images - 2).softmax(1) for images in batches])


def train_peer(arguments: argparse.Namespace) -> None:
    """The learning rate follows a cosine over `seconds`, and the weights of the best epoch are kept."""
    torch.manual_seed(0)
    with arguments.table.open(encoding="utf-8", newline="") as file:
        labels = {row["image"]: row["label"] for row in csv.DictReader(file)}
    classes, split = sorted(set(labels.values())), json.loads(arguments.splits.read_bytes())[0]
    images, targets = {}, {}
    for part, names in split.items():
        dataset = ImageFiles([arguments.table.parent / name for name in names], arguments.size)
        images[part] = torch.cat(list(DataLoader(dataset, BATCH_SIZE)))
        targets[part] = torch.tensor([classes.index(labels[name]) for name in names])
    network, augment = build_network(arguments.peer, len(classes), True), build_augmentation(arguments.peer)
    optimizer, start_time, best_accuracy = torch.optim.AdamW(network.parameters(), fused=True), time.time(), -1
    while time.time() < start_time + arguments.seconds:
        network.train()
        for indices in DataLoader(range(len(targets["train"])), BATCH_SIZE, shuffle=True, drop_last=True):
            if (progress := (time.time() - start_time) / arguments.seconds) >= 1:
                break
            optimizer.param_groups[0]["lr"] = LEARNING_RATES[arguments.peer] * (1 + np.cos(np.pi * progress)) / 2
            batch = torch.stack(list(map(augment, images["train"][indices])))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(4 * batch - 2), targets["train"][indices]).backward()
            optimizer.step()
        probabilities = predict_batches(network, images["val"].split(PREDICTION_BATCH_SIZE))
        accuracy = (probabilities.argmax(1) == targets["val"]).double().mean().item()
        print(json.dumps({"time": time.time(), "accuracy": accuracy}), flush=True)
        if accuracy > best_accuracy:
            best_accuracy = accuracy
            torch.save({"classes": classes, "weights": network.state_dict()}, arguments.weights)


def predict_with_peer(arguments: argparse.Namespace) -> None:
    checkpoint, paths = torch.load(arguments.weights), sorted(arguments.images.iterdir())
    network = build_network(arguments.peer, len(classes := checkpoint["classes"]), False)
    network.load_state_dict(checkpoint["weights"])
    # Forked workers start at once; Python 3.14's default would import torch again.
    workers = {"num_workers": arguments.workers, "multiprocessing_context": "fork" if arguments.workers else None}
    probabilities = predict_batches(
        network, DataLoader(ImageFiles(paths, arguments.size), PREDICTION_BATCH_SIZE, **workers)
    )
    with arguments.out.open("w", encoding="utf-8", newline="") as file:
        rows = ([path.name, classes[row.argmax()], *row.tolist()] for path, row in zip(paths, probabilities))
        csv.writer(file).writerows([["image", "label", *(f"p_{name}" for name in classes)], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("verb", choices=["train", "predict"])
    parser.add_argument("peer", choices=LEARNING_RATES)
    for name in ("weights", "--table", "--splits", "--images", "--out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--size", type=int, nargs=2, required=True)
    arguments = parser.parse_args()
    (train_peer if arguments.verb == "train" else predict_with_peer)(arguments)


if __name__ == "__main__":
    main()
