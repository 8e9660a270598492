import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_image


@pytest.fixture
def photograph():
    """scikit-learn's flower (danielbuechele, CC BY 2.0), as ImageNet models expect it."""
    image = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 255
    square = F.interpolate(image[..., 106:533], size=224, mode="bilinear", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return ((square - mean) / deviation).contiguous()
