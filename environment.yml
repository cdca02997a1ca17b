# Every pin, for both ways to run Caffe. scripts/run builds this environment, which has pycaffe; so
# does `conda env create -f environment.yml`, followed by `caffepg setup`. Any other Python fetches
# only the exact builds below, NAME=VERSION=BUILD, with no solver, and checks each against its
# SHA-256 in caffepg/backend/install/repodata.json.
#
# The Caffe build asks for a scikit-image that no longer solves, so it is installed last, unsolved:
# unsolved: caffe=1.0=py38h651ffd7_210
name: caffepg
channels:
  - conda-forge
dependencies:
  # What libcaffe links against,
  - boost=1.72.0=py38h1e42940_1
  - boost-cpp=1.72.0=h312852a_5
  - gflags=2.2.2=h5888daf_1005
  - glog=0.4.0=h49b9bf7_3
  - hdf5=1.10.6=nompi_h6a2412b_1114
  - leveldb=1.23=he05e8a1_1
  - libgcc=16.2.0=ha9f2e26_7
  - libopenblas=0.3.25=pthreads_h413a1c8_0
  - libopencv=4.3.0=py38_2
  - libprotobuf=3.12.4=h8b12597_0
  - libstdcxx=16.2.0=h934c35e_7
  - lmdb=0.9.35=h25c0377_0
  - python=3.8.15=h257c98d_0_cpython
  # and what those link against.
  - _openmp_mutex=4.5=20_gnu
  - jasper=1.900.1=h07fcdf6_1006
  - jpeg=9e=h0b41bf4_3
  - keyutils=1.6.3=h7cc23a3_1
  - krb5=1.19.3=h3790be6_0
  - lerc=4.2.0=hdb68285_0
  - libblas=3.9.0=20_linux64_openblas
  - libcblas=3.9.0=20_linux64_openblas
  - libcurl=7.86.0=h7bff187_1
  - libdeflate=1.25=hd45a770_1
  - libgfortran5=16.2.0=h6b99dfc_7
  - libgomp=16.2.0=he0feb66_7
  - liblapack=3.9.0=20_linux64_openblas
  - liblzma=5.8.3=hb03c661_1
  - libnghttp2=1.51.0=hdcd2b5c_0
  - libpng=1.6.43=h2797004_0
  - libssh2=1.10.0=haa6b8db_3
  - libtiff=4.4.0=h82bc61c_5
  - libwebp-base=1.6.0=hd42ef1d_1
  - libzlib=1.2.13=h4ab18f5_6
  - openssl=1.1.1w=hd590300_0
  - snappy=1.1.10=hdb0a2a9_1
  - zstd=1.5.6=ha6fb4c9_0
  # Compiles the tuned layers and the C interface, for glibc 2.17 and later.
  - binutils_impl_linux-64=2.45.1=bootstrap_h59bd682_2
  - gcc_impl_linux-64=12.4.0=h26ba24d_2
  - gxx_impl_linux-64=12.4.0=h3ff227c_2
  - kernel-headers_linux-64=3.10.0=he073ed8_18
  - ld_impl_linux-64=2.45.1=bootstrap_ha15bf96_2
  - libgcc-devel_linux-64=12.4.0=h1762d19_102
  - libstdcxx-devel_linux-64=12.4.0=h1762d19_102
  - sysroot_linux-64=2.17=h0157908_18
  # What pycaffe imports.
  - protobuf=3.12
  - numpy=1.24
  - scipy=1.10
  - scikit-image=0.21
  - six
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
      - webencodings==0.5.1
      - cloudpickle==3.1.1
      - eval_type_backport==0.4.0
      - py-rattler==0.25.0
      - pygame==2.6.1
      - optuna==4.5.0
      - h5py==3.11.0
      # The newest releases that leave Caffe's protobuf alone.
      - protobuf==3.12.4
      - onnx==1.12.0
      - tensorboardX==2.6
      - onnxruntime==1.19.2
      # OpenCV 5 has no Caffe importer.
      - opencv-python-headless==4.10.0.84
      - autograd==1.7.0
      - hypothesis==6.113.0
      - mypy==1.14.1
      - types-PyYAML==6.0.12.20241230
      - ruff==0.17.8
      - import-linter==2.0
      - --editable=.
