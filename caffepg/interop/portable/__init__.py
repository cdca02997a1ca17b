"""What a net means outside Caffe, said once. layers.py brings each layer into one spelling, and
operators.py turns those into ONNX's operators, which an ONNX file stores and a twin runs."""
