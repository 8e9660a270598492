"""torchvision's compiled ops, against definitions in ordinary ops.

PyPI's torchvision cannot load those ops beside a CPU build of torch, so these tests declare them.
"""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from support import buckets, to

POOLING = "float spatial_scale, SymInt pooled_height, SymInt pooled_width"
SAMPLING = "int sampling_ratio, bool aligned"
DEFORMATION = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
    "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, "
    "SymInt groups, SymInt offset_groups, bool use_mask"
)
SCHEMAS = [
    "nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    f"roi_align(Tensor input, Tensor rois, {POOLING}, {SAMPLING}) -> Tensor",
    f"_roi_align_backward(Tensor grad, Tensor rois, {POOLING}, SymInt batch_size, "
    f"SymInt channels, SymInt height, SymInt width, {SAMPLING}) -> Tensor",
    f"deform_conv2d({DEFORMATION}) -> Tensor",
    f"_deform_conv2d_backward(Tensor grad, {DEFORMATION}) -> ({', '.join(['Tensor'] * 5)})",
]


@pytest.fixture(scope="module")
def vision():
    library = torch.library.Library("torchvision", "FRAGMENT")
    for schema in SCHEMAS:
        library.define(schema)
    return torch.ops.torchvision, library


@pytest.fixture
def ops(vision):
    return vision[0]


def random_boxes(count):
    corners = torch.rand(count, 2) * 10 - 1
    return torch.cat([corners, corners + torch.rand(count, 2) * 6], 1)


def area(box):
    return (box[2:] - box[:2]).clamp(min=0).prod()


def suppress(boxes, scores, threshold):
    def overlap(a, b):
        shared = area(torch.cat([a[:2].maximum(b[:2]), a[2:].minimum(b[2:])]))
        return shared / (area(a) + area(b) - shared)

    kept = []
    for i in scores.argsort(descending=True, stable=True).tolist():
        if all(overlap(boxes[i], boxes[j]) <= threshold for j in kept):
            kept.append(i)
    return kept


@pytest.mark.parametrize(("count", "padding"), [(0, "on"), (40, "on"), (40, "poisoned")])
def test_nms_keeps_the_best_of_overlapping_boxes(ops, count, padding):
    boxes, scores = random_boxes(count), torch.randint(9, (count,)).float()
    with buckets(padding):
        assert ops.nms(boxes.tpu(), scores.tpu(), 0.2).tolist() == suppress(boxes, scores, 0.2)


def sample(images, y, x, beyond):
    """Interpolates [n, c, h, w] at positions in pixels."""
    height, width = images.shape[2:]
    grid = torch.stack([x / (width - 1), y / (height - 1)], -1) * 2 - 1
    return F.grid_sample(images, grid, padding_mode=beyond, align_corners=True)


def align(images, rois, scale, bins, ratio, is_aligned):
    pooled = []
    for image, *box in rois.tolist():
        left, top, right, bottom = (edge * scale - is_aligned / 2 for edge in box)
        along, counts = [], []
        for start, end, count in zip((top, left), (bottom, right), bins, strict=True):
            size = end - start if is_aligned else max(end - start, 1)
            counts.append(ratio if ratio > 0 else math.ceil(size / count))
            total = count * counts[-1]
            along.append(start + (torch.arange(total).double() + 0.5) * size / total)
        y, x = torch.meshgrid(*along, indexing="ij")
        is_near = (y >= -1) & (y <= images.shape[2]) & (x >= -1) & (x <= images.shape[3])
        samples = sample(images[None, int(image)], y[None], x[None], "border") * is_near
        pooled.append(F.avg_pool2d(samples, counts))
    return torch.cat(pooled)


@pytest.mark.parametrize(
    ("ratio", "is_aligned", "dtype"),
    [(2, True, torch.float32), (-1, False, torch.float32), (-1, True, torch.bfloat16)],
)
def test_roi_align_and_its_gradient(ops, ratio, is_aligned, dtype):
    images, grad = torch.randn(2, 3, 7, 9).to(dtype), torch.randn(5, 3, 2, 3).to(dtype)
    rois = torch.cat([torch.randint(2, (5, 1)), random_boxes(5)], 1)
    exact = images.double().requires_grad_()
    expected = align(exact, rois, 0.8, (2, 3), ratio, is_aligned)
    expected.backward(grad.double())
    pooling, sampling = (rois.tpu(), 0.8, 2, 3), (ratio, is_aligned)
    out = ops.roi_align(images.tpu(), *pooling, *sampling)
    back = ops._roi_align_backward(grad.tpu(), *pooling, *images.shape, *sampling)
    torch.testing.assert_close(to("cpu", [out, back]), [expected.to(dtype), exact.grad.to(dtype)])


def deform(images, weight, offset, mask, bias, stride, pad, dilation, groups, offset_groups):
    taps = list(itertools.product(*map(range, weight.shape[2:])))
    offset = offset.unflatten(1, (offset_groups, len(taps), 2))
    mask = mask.unflatten(1, (offset_groups, len(taps), 1))
    rows, columns = (torch.arange(n) * stride - pad for n in offset.shape[-2:])
    out = bias[:, None, None]
    for tap, (i, j) in enumerate(taps):
        samples = []
        for group, part in enumerate(images.chunk(offset_groups, 1)):
            dy, dx = offset[:, group, tap].unbind(1)
            y, x = rows[:, None] + i * dilation + dy, columns + j * dilation + dx
            samples.append(sample(part, y, x, "zeros") * mask[:, group, tap])
        out = out + F.conv2d(torch.cat(samples, 1), weight[..., i, j, None, None], groups=groups)
    return out


def test_deformable_convolution_and_its_gradients(ops):
    shapes = [(2, 4, 6, 7), (6, 2, 2, 3), (2, 24, 3, 3), (2, 12, 3, 3), (6,)]
    operands, grad = [torch.randn(shape) for shape in shapes], torch.randn(2, 6, 3, 3)
    exact = [operand.double().requires_grad_() for operand in operands]
    expected = deform(*exact, stride=2, pad=1, dilation=2, groups=2, offset_groups=2)
    expected = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    arguments = [*to("tpu", operands), 2, 2, 1, 1, 2, 2, 2, 2, True]
    actual = [ops.deform_conv2d(*arguments), *ops._deform_conv2d_backward(grad.tpu(), *arguments)]
    torch.testing.assert_close(to("cpu", actual), [x.float() for x in expected])


def test_bad_boxes_raise(ops):
    images = torch.ones(2, 1, 4, 4).tpu()
    with pytest.raises(RuntimeError, match=r"boxes of \[n, 4\]"):
        ops.nms(torch.ones(3, 5).tpu(), torch.ones(3).tpu(), 0.5)
    with pytest.raises((IndexError, RuntimeError), match="2"):
        ops.roi_align(images, torch.tensor([[2.0, 0, 0, 1, 1]]).tpu(), 1, 2, 2, 2, True).cpu()
