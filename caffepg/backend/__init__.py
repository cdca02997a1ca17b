"""This is the only package that calls Caffe, and it holds every workaround for Caffe."""
