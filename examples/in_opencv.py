"""Run the exported policy with OpenCV alone: python in_opencv.py FOLDER"""

import sys

import cv2
import numpy as np

net = cv2.dnn.readNetFromCaffe(f"{sys.argv[1]}/deploy.prototxt", f"{sys.argv[1]}/deploy.caffemodel")
for position in (4200, 5800):
    net.setInput(np.array([[position, 0]], np.float32))
    action = ["push left", "coast", "push right"][net.forward("action").argmax()]
    print(f"at rest at {position} mm: {action}")
