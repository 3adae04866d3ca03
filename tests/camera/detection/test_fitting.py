import numpy as np
import pytest

from camera.detection.fitting import Fit

PIXELS = 384 * 512


@pytest.mark.parametrize("size", [(640, 480), (1920, 1080), (1080, 1920), (20, 50), (1, 1), (4096, 1024)])
def test_any_picture_is_scaled_to_about_the_same_area_with_its_aspect(size):
    width, height = Fit.to_area(*size, PIXELS).outer
    assert (width % 32, height % 32) == (0, 0)
    assert width * height == pytest.approx(PIXELS, rel=0.15)
    assert width / height == pytest.approx(size[0] / size[1], rel=0.05)


@pytest.mark.parametrize("size", [(8192, 1), (1, 8192)])
def test_a_sliver_costs_no_more_than_a_frame(size):
    scaled = Fit.to_area(*size, PIXELS).apply(np.zeros((size[1], size[0], 3), np.uint8))
    assert min(scaled.shape[:2]) == 32
    assert scaled.shape[0] * scaled.shape[1] <= 1.25 * PIXELS


def test_undoing_a_letterbox_finds_the_picture_again():
    fit = Fit.within(30, 120, (64, 32))
    rows, columns = np.nonzero(fit.apply(np.full((120, 30, 3), 255, np.uint8))[..., 0] == 255)
    corners = [columns.min() / 64, rows.min() / 32, (columns.max() + 1) / 64, (rows.max() + 1) / 32]
    assert corners == [28 / 64, 0, 36 / 64, 1]
    assert fit.undo(np.float32([corners])).tolist() == [[0, 0, 1, 1]]
