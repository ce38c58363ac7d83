"""A pretrained detector, judged by how many of float's detections it keeps."""

import tempfile
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torchvision.ops import box_iou

import fxq
from benchmarks.workloads import IMAGENET, read_images
from fxq.api.targets import BACKENDS

_OUTPUTS = ["logits", "pred_boxes"]
_SURE, _FOUND, _OVERLAP = 0.7, 0.5, 0.5


def _detections(logits: Tensor, boxes: Tensor, least: float) -> tuple[Tensor, Tensor]:
    """The corners and classes of one picture's. The last class means no object."""
    scores, classes = logits.softmax(1)[:, :-1].max(1)
    centres, sizes = boxes[scores > least].chunk(2, 1)
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 1), classes[scores > least]


def _found_again(one: list[Tensor], other: list[Tensor]) -> Tensor:
    """For each sure detection of `one` in these pictures, whether `other` finds its class there."""
    found = []
    for picture in range(len(one[0])):
        boxes, classes = _detections(one[0][picture], one[1][picture], _SURE)
        other_boxes, other_classes = _detections(other[0][picture], other[1][picture], _FOUND)
        found.append(((box_iou(boxes, other_boxes) > _OVERLAP) & (classes[:, None] == other_classes)).any(1))
    return torch.cat(found)


@torch.no_grad()
def detection(data: Path, calibration: int, pictures: int) -> None:
    """how many of float DETR's detections its file keeps in ONNX Runtime, and how many it adds"""
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    seen, _ = read_images(data / "imagenet1k" / "calibration", *IMAGENET, calibration)
    unseen, _ = read_images(data / "imagenet1k" / "evaluation", *IMAGENET, pictures)
    quantized = fxq.quantize(model, seen, outputs=_OUTPUTS)
    print(quantized.summary(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        quantized.export(path := Path(folder, "detr.onnx"), outputs=_OUTPUTS)
        run, megabytes = BACKENDS["onnxruntime"].open(path), path.stat().st_size / 1e6
        pairs = [(list(map(model(*batch).get, _OUTPUTS)), run(batch)) for batch in unseen]
    kept = torch.cat([_found_again(in_float, in_file) for in_float, in_file in pairs])
    added = torch.cat([~_found_again(in_file, in_float) for in_float, in_file in pairs])
    print(f"detr: keeps {int(kept.sum())} of {len(kept)} detections, and adds {int(added.sum())}; {megabytes:.1f} MB")
