"""The only part of caffepg that knows Caffe. Each workaround for Caffe lives here, once."""
