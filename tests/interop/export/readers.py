"""Runs exported files in runtimes that know nothing of caffepg."""

import cv2
import onnxruntime

from tests.helpers import HAS_PYCAFFE


def in_pycaffe(folder, batch):
    import caffe

    text, caffemodel = str(folder / "deploy.prototxt"), str(folder / "deploy.caffemodel")
    net = caffe.Net(text, caffe.TEST, weights=caffemodel)
    assert (net.inputs, net.outputs) == (list(batch), ["action"])
    for name, array in batch.items():
        net.blobs[name].reshape(*array.shape)
    return net.forward(**batch)["action"].copy()


def in_opencv(folder, batch):
    net = cv2.dnn.readNetFromCaffe(
        str(folder / "deploy.prototxt"), str(folder / "deploy.caffemodel")
    )
    for name, array in batch.items():
        net.setInput(cv2.Mat(array, wrap_channels=False), name)
    return net.forward("action")


def in_onnxruntime(folder, batch):
    return onnxruntime.InferenceSession(str(folder / "policy.onnx")).run(["action"], batch)[0]


READERS = [*[in_pycaffe] * HAS_PYCAFFE, in_opencv, in_onnxruntime]


def outputs(folder, batch):
    """Return the output `action` from each runtime."""
    return [reader(folder, batch) for reader in READERS]
