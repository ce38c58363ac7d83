"""What runtimes compute. Each built-in target has one file, with its kernels and its workarounds."""

from fxq.targets.ncnn import NCNN
from fxq.targets.onnxruntime import ONNXRUNTIME, ONNXRUNTIME_AVX2, ONNXRUNTIME_VNNI
from fxq.targets.openvino import OPENVINO
from fxq.targets.power_of_two import POWER_OF_TWO
from fxq.targets.qnn import QNN, QNN_INT
from fxq.targets.target import BUILT_IN, Target
from fxq.targets.tensorrt import TENSORRT

DEFAULT_TARGET = ONNXRUNTIME
TARGETS = {
    target.name: target
    for target in (
        ONNXRUNTIME, ONNXRUNTIME_AVX2, ONNXRUNTIME_VNNI, OPENVINO, TENSORRT, QNN, QNN_INT, NCNN, POWER_OF_TWO
    )
}  # fmt: skip
BUILT_IN.update(TARGETS)


def target_from(choice: str | Target) -> Target:
    return choice if isinstance(choice, Target) else Target.named(choice)
