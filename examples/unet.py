"""Trains a diffusion model on images, and saves a picture of its samples."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.images import find_images, read_image, write_digits, write_grid
from common.job import Job, Stopwatch, new_parser

# For each size: the side of an image, the widths of the levels, and the learning rate.
SIZES = {"small": (16, (32, 64), 2e-3), "real": (64, (128, 256, 256, 512), 2e-4)}
TIME_WIDTH = 64
SAMPLING_STEPS = 30
GRID = 6


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)
            )
            for width in (inputs, outputs)
        )
        self.time, self.skip = nn.Linear(TIME_WIDTH, outputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x) + self.time(time)[..., None, None])


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(TIME_WIDTH, TIME_WIDTH), nn.SiLU())
        self.enter = nn.Conv2d(3, widths[0], 3, padding=1)
        self.down = nn.ModuleList(map(Block, [widths[0], *widths], widths))
        self.middle = Block(widths[-1], widths[-1])
        below = [*widths[1:], widths[-1]]
        self.up = nn.ModuleList(Block(a + b, a) for a, b in zip(widths, below, strict=True))
        self.leave = nn.Sequential(
            nn.GroupNorm(8, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 3, 3, padding=1)
        )

    def forward(self, x: Tensor, angle: Tensor) -> Tensor:
        waves = angle.view(-1, 1) * torch.arange(1, TIME_WIDTH // 2 + 1, device=x.device)
        time = self.time(torch.cat([waves.sin(), waves.cos()], dim=1))
        x, skips = self.enter(x), []
        for block in self.down:
            skips.append(block(x, time))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x, time)
        for block in reversed(self.up):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], dim=1), time)
        return self.leave(x).float()


def velocity_loss(model: nn.Module, images: Tensor) -> Tensor:
    """Returns the v-prediction loss.

    The angle mixes the image (at 0) with pure noise (at pi / 2). The model predicts the derivative
    of that mixture with respect to the angle.
    """
    angle = torch.rand(len(images), 1, 1, 1, device=images.device) * math.pi / 2
    noise = torch.randn_like(images)
    noisy = angle.cos() * images + angle.sin() * noise
    return F.mse_loss(model(noisy, angle), angle.cos() * noise - angle.sin() * images)


@torch.no_grad()
def sample(job: Job, model: UNet, side: int) -> Tensor:
    turn = math.pi / 2 / SAMPLING_STEPS
    x = torch.randn(GRID * GRID, 3, side, side).to(job.device)
    watch = Stopwatch(job.device, range(SAMPLING_STEPS, 0, -1))
    for step in watch:
        with job.autocast():
            velocity = model(x, torch.full((len(x),), step * turn).to(job.device))
        x = math.cos(turn) * x - math.sin(turn) * velocity
        # The loop reads no value, so without this call many steps would become one large program.
        torch.get_device_module(job.device).synchronize()
    job.note_speed("denoising", watch, (len(x), "images"))
    return (x + 1) / 2


def main(arguments: Sequence[str] | None = None) -> tuple[Job, Path]:
    parser = new_parser(__doc__, steps=2000, batch_size=16)
    parser.add_argument(
        "--data", type=Path, help="a folder of images, instead of handwritten digits"
    )
    parser.add_argument("--output", type=Path, default="samples.png", help="the picture to write")
    job = Job(parser, arguments)
    output = job.options.output
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg") or not output.parent.is_dir():
        parser.error("--output must be a .png or .jpg file in a folder that exists")

    side, widths, rate = SIZES[job.options.size]
    model = UNet(widths).to(job.device)
    forward = job.prepare(model)
    with tempfile.TemporaryDirectory() as scratch:
        files = find_images(job.options.data or write_digits(Path(scratch)))

        def compute_loss() -> Tensor:
            images = torch.stack([read_image(files[i], side) for i in job.sample(len(files))])
            return velocity_loss(forward, (2 * images - 1).to(job.device))

        optimizer = torch.optim.Adam(model.parameters(), rate)
        job.train(model, optimizer, compute_loss, (job.ranks * job.options.batch_size, "images"))
    if job.rank == 0:
        write_grid(sample(job, model, side), output, GRID)
        job.print(f"wrote {output}")
    job.finish()
    return job, output


if __name__ == "__main__":
    main()
