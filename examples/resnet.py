"""Classifies images with a pretrained ResNet, and then trains it on a folder of classes."""

import json
import tempfile
from collections.abc import Sequence
from importlib.resources import files as files_of
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from common.images import find_classes, find_images, read_image, write_digits
from common.job import Job, Stopwatch, at_least, new_parser

# For each size: the pretrained weights, the number of blocks in each stage, the kernel sizes in a
# block, and the side of a training image in pixels.
SIZES = {
    "small": ("timm/resnet18.a1_in1k", (2, 2, 2, 2), (3, 3), 32),
    "real": ("timm/resnet50.a1_in1k", (3, 4, 6, 3), (1, 3, 1), 224),
}
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, kernels: Sequence[int]) -> None:
        super().__init__()
        self.depth, self.outputs = len(kernels), width * (4 if len(kernels) == 3 else 1)
        widths = [inputs, *[width] * (self.depth - 1), self.outputs]
        for i, kernel in enumerate(kernels):
            step = stride if i == kernels.index(3) else 1
            self.add_module(f"conv{i + 1}", convolution(widths[i], widths[i + 1], kernel, step))
            self.add_module(f"bn{i + 1}", nn.BatchNorm2d(widths[i + 1]))
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != self.outputs:
            self.downsample.extend(
                [convolution(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)]
            )

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for i in range(1, self.depth + 1):
            y = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(y.relu() if i > 1 else y))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Sequential):
    def __init__(self, depths: Sequence[int], kernels: Sequence[int]) -> None:
        super().__init__()
        self.conv1, self.bn1, width = convolution(3, 64, 7, 2), nn.BatchNorm2d(64), 64
        self.shrink = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        for stage, depth in enumerate(depths):
            blocks = nn.Sequential()
            for i in range(depth):
                blocks.append(Block(width, 64 << stage, 2 if stage > 0 and i == 0 else 1, kernels))
                width = blocks[-1].outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.fc = nn.Linear(width, 1000)


def batch_of(job: Job, files: Sequence[Path], side: int) -> Tensor:
    images = torch.stack([read_image(file, side) for file in files])
    return ((images - MEAN) / DEVIATION).to(job.device)


@torch.no_grad()
def predict(job: Job, model: ResNet, files: list[Path], side: int) -> Tensor:
    """Returns the probability of each class."""
    size = min(job.options.batch_size, len(files))
    results, watch = [], Stopwatch(job.device, range(0, len(files), size))
    for start in watch:
        # Fill up the last batch with repeats, because a smaller batch would need a compilation.
        images = batch_of(job, [files[i % len(files)] for i in range(start, start + size)], side)
        with job.autocast():
            results.append(model(images).float().softmax(-1).cpu())
    job.note_speed("inference", watch, (size, "images"))
    return torch.cat(results)[: len(files)]


def classify(job: Job, model: ResNet) -> list[str]:
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    names = json.loads(config.read_text())["id2label"]
    # scikit-learn's two photographs are by danielbuechele and vultilion, CC BY 2.0.
    paths = job.options.images or [Path(str(files_of("sklearn.datasets") / "images"))]
    files = [file for path in paths for file in find_images(path)]
    chances, classes = predict(job, model, files, 224).max(-1)
    labels = [names[str(number)] for number in classes.tolist()]
    for file, label, chance in zip(files, labels, chances, strict=True):
        job.print(f"{file.name}: {label} ({chance:.0%})")
    return labels


def train(job: Job, model: ResNet, folder: Path, side: int) -> float:
    """Trains on nine tenths of the images, and returns the accuracy on the other tenth."""
    files, classes, names = find_classes(folder)
    order, labels = torch.randperm(len(files)), torch.tensor(classes)
    held_out, pool = order.tensor_split([max(len(files) // 10, 1)])
    model.fc = nn.Linear(model.fc.in_features, len(names)).to(job.device)
    forward = job.prepare(model)

    def compute_loss() -> Tensor:
        chosen = pool[job.sample(len(pool))]
        images = batch_of(job, [files[i] for i in chosen], side)
        return F.cross_entropy(forward(images), labels[chosen].to(job.device))

    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    job.train(model, optimizer, compute_loss, (job.ranks * job.options.batch_size, "images"))
    guesses = predict(job, model, [files[i] for i in held_out], side).argmax(-1)
    accuracy = (guesses == labels[held_out]).float().mean().item()
    job.print(
        f"accuracy on {len(held_out)} held-out images of {len(names)} classes: {accuracy:.1%}"
    )
    return accuracy


def main(arguments: Sequence[str] | None = None) -> tuple[Job, list[str], float | None]:
    parser = new_parser(__doc__, steps=150, batch_size=32)
    parser.add_argument(
        "--images",
        type=Path,
        nargs="+",
        help="files or folders to classify, instead of two photographs",
    )
    parser.add_argument(
        "--data",
        type=Path,
        help="a folder with one of images for each class, instead of handwritten digits",
    )
    parser.add_argument(
        "--side", type=at_least(8), help="of the training images, instead of what --size picks"
    )
    job = Job(parser, arguments)

    weights, depths, kernels, side = SIZES[job.options.size]
    model = ResNet(depths, kernels)
    model.load_state_dict(load_file(hf_hub_download(weights, "model.safetensors")))
    labels, accuracy = classify(job, model.to(job.device).eval()), None
    if job.options.steps > 0:
        with tempfile.TemporaryDirectory() as scratch:
            folder = job.options.data or write_digits(Path(scratch))
            accuracy = train(job, model, folder, job.options.side or side)
    job.finish()
    return job, labels, accuracy


if __name__ == "__main__":
    main()
