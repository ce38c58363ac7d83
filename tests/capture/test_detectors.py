"""torchvision's detectors, whole: from a list of images to boxes, scores and labels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign, box_iou

import fxq
from tests.support import Lambda, run, sqnr

GREY = torch.tensor([0.485, 0.456, 0.406])[:, None, None].repeat(1, 40, 48)  # normalized to zero, so nothing is found


class Pyramid(nn.Module):
    def __init__(self, out_channels=32):
        super().__init__()
        self.fine, self.coarse = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU()), nn.Conv2d(32, 32, 3, 2, 1)
        self.out_channels = out_channels

    def forward(self, x):
        return {"0": (fine := self.fine(x)), "1": self.coarse(fine)}


def ssd():
    anchors = DefaultBoxGenerator([[2], [2]])
    return detection.ssd.SSD(Pyramid([32, 32]), anchors, (48, 48), 3, score_thresh=0.45, detections_per_img=10)


def one_stage(cls, threshold):
    anchors = AnchorGenerator([[16], [32]], [[1.0]] * 2)
    return cls(Pyramid(), 3, 64, 96, anchor_generator=anchors, score_thresh=threshold, detections_per_img=10)


def two_stages(cls, **heads):
    return cls(
        Pyramid(),
        min_size=64,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator([[16], [32]], [[1.0]] * 2),
        rpn_score_thresh=0.52,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 2, canonical_scale=24),
        box_head=detection.faster_rcnn.TwoMLPHead(128, 32),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(32, 3),
        box_detections_per_img=10,
        **heads,
    )


DETECTORS = {
    "ssd": ssd,
    "retinanet": lambda: one_stage(detection.RetinaNet, 0.55),
    "fcos": lambda: one_stage(detection.FCOS, 0.55),
    "faster_rcnn": lambda: two_stages(detection.FasterRCNN),
    "mask_rcnn": lambda: two_stages(
        detection.MaskRCNN,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=detection.mask_rcnn.MaskRCNNHeads(32, [16], 1),
        mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(16, 16, 3),
    ),
}


def detector(name):
    model = DETECTORS[name]()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, a=0.7)
            layer.bias = None if layer.bias is None else nn.Parameter(torch.zeros_like(layer.bias))
    return model.eval()


def picture(height, width):
    return F.interpolate(torch.rand(1, 3, 6, 6), (height, width), mode="bilinear")[0]


def matches(wanted, actual):
    """The indices of the detections on each side that have the same class and nearly the same box."""
    grown = (side["boxes"] + torch.tensor([-1, -1, 1, 1]) for side in (wanted, actual))  # some have no area
    overlaps = box_iou(*grown) * (wanted["labels"][:, None] == actual["labels"])
    best, there = overlaps.max(1)
    return (best > 0.8).nonzero()[:, 0], there[best > 0.8]


@pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning", "ignore::fxq.SpeedWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "ssd")) for name in DETECTORS]
)
@torch.no_grad()
def test_one_file_finds_the_float_detections_at_any_size_or_none(name, path):
    model = detector(name)
    lists = [[picture(50, 60 + index), picture(70, 44)] for index in range(3)] + [[picture(40, 40)]]
    quantized = fxq.quantize(model, lists, scheme="w8a8", effort="fast")
    quantized.export(path)
    quantized.save(saved := path.with_suffix(".fxq"))
    images = [picture(49, 49), picture(90, 41), picture(30, 120)]
    in_float = [model([image])[0] for image in images]
    in_file = [dict(zip(in_float[0], run(path, image), strict=True)) for image in images]
    assert list(quantized.graph.outputs) == list(in_float[0])
    for results in (in_file, fxq.load(saved)(images), quantized.convert()(images)):
        for wanted, actual in zip(in_float, results, strict=True):
            here, there = matches(wanted, actual)
            assert len(here) >= max(3, 0.6 * len(wanted["boxes"]))
            assert all(sqnr(wanted[key][here], actual[key][there]) > 15 for key in wanted)
    assert [len(output) for output in (*run(path, GREY), model([GREY])[0]["boxes"])] == [0] * (len(in_float[0]) + 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["fcos", "mask_rcnn"])
@torch.no_grad()
def test_the_capture_equals_the_model_at_other_sizes(name):
    graph = fxq.trace(model := detector(name), [picture(50, 70)])
    for image in (picture(90, 41), picture(30, 120), GREY):
        torch.testing.assert_close(graph([image]), model([image]), rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
def test_a_detector_trains_on_its_targets_and_exports(path):
    target = {"boxes": torch.tensor([[5.0, 5, 30, 30]]), "labels": torch.tensor([1])}
    batches = [((picture(50, 60), picture(40, 44)), (target, target)) for _ in range(3)]
    trainable = fxq.prepare_qat(detector("ssd"), batches, effort="fast")
    sum(trainable(*batches[0]).values()).backward()
    trainable.export(path, outputs=["labels", "boxes"])
    [wanted] = trainable.eval()([image := picture(64, 50)])
    assert len(matches(wanted, dict(zip(["labels", "boxes"], run(path, image), strict=True)))[0]) >= 8


def bright_spots(m, images):
    return [{"values": (values := m.conv(image).flatten())[values > m.threshold]} for image in images]


def test_a_list_of_any_length_and_a_stack_go_image_by_image():
    model, images = Lambda(bright_spots, conv=nn.Conv2d(3, 2, 1), threshold=-9), [picture(6, 7), picture(5, 4)]
    graph = fxq.trace(model, images)
    assert graph.dynamic_axes == {"x": {1: "height", 2: "width"}}
    for given in (images * 2, torch.rand(3, 3, 4, 4), []):
        torch.testing.assert_close(graph(given), model(given))
    with pytest.raises(fxq.FxqError, match="list of images"):
        graph(images[0])


def test_images_that_depend_on_one_another_stay_together():
    class Differences(nn.Module):
        def forward(self, frames: list[torch.Tensor]):
            return [{"change": (frame - frames[0]).abs()} for frame in frames]

    frames = [picture(6, 6), picture(6, 6)]
    torch.testing.assert_close(fxq.trace(Differences(), frames)(frames), Differences()(frames))


def test_finding_nothing_does_not_pass_for_no_error():
    model = Lambda(bright_spots, conv=nn.Conv2d(3, 2, 1), threshold=9)
    with pytest.warns(fxq.AccuracyWarning, match="selects nothing"):
        fxq.quantize(model, [[picture(6, 6), picture(6, 6)]], effort="fast")


def test_finding_just_what_float_finds_is_not_taken_for_finding_nothing():
    model = Lambda(lambda net, x: (net.linear(x).abs() > 1).nonzero(), linear=nn.Linear(4, 4, bias=False))
    nn.init.eye_(model.linear.weight)
    quantized = fxq.quantize(model, [torch.randint(2, (16, 4)) * 2.0], effort="fast")
    assert quantized.sqnr == torch.inf and "selects nothing" not in quantized.summary()
