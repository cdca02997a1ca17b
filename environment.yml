# The environment that scripts/run builds. Use that script rather than `conda env create`:
# the Caffe build below asks for a scikit-image that no longer solves, so the script installs
# it last, by URL, which skips the solver.
#
# unsolved: caffe=1.0=py38h651ffd7_210
name: caffepg
channels:
  - conda-forge
dependencies:
  # What that Caffe build links against or imports.
  - python=3.8
  - boost=1.72
  - glog=0.4
  - gflags=2.2
  - hdf5=1.10.6
  - libprotobuf=3.12
  - protobuf=3.12
  - libopencv=4.3
  - lmdb=0.9
  - leveldb=1.23
  - snappy=1.1
  - libblas=*=*openblas
  - libopenblas=0.3.25
  - numpy=1.24
  - scipy=1.10
  - scikit-image=0.21
  - six
  # Compiles the tuned layers.
  - gxx_linux-64=12
  # caffepg's own needs.
  - pyyaml=6.0
  - tqdm=4.67
  - matplotlib-base=3.7
  - imageio-ffmpeg
  - mpi4py=4.0
  - mpich=4.2
  - pytest=8.3
  - pip
  - pip:
      - gymnasium==1.1.1
      - threadpoolctl==3.5.0
      - typing_extensions==4.13.2
      - cloudpickle==3.1.1
      - eval_type_backport==0.4.0
      - pygame==2.6.1
      # The newest releases that leave Caffe's protobuf alone.
      - protobuf==3.12.4
      - onnx==1.12.0
      - tensorboardX==2.6
      - onnxruntime==1.19.2
      # OpenCV 5 has no Caffe importer.
      - opencv-python-headless==4.10.0.84
      - hypothesis==6.113.0
      - mypy==1.14.1
      - types-PyYAML==6.0.12.20241230
      - ruff==0.17.8
      - import-linter==2.0
