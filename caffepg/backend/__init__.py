"""The only part of caffepg that imports Caffe. Each workaround for Caffe lives here, once."""
