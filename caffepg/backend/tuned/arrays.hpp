// What the kernels need of Python and numpy: views of arguments, and new arrays.
#pragma once

// Python 3.8 would include crypt.h, which it does not need and which conda's compiler lacks.
#include <pyconfig.h>
#undef HAVE_CRYPT_H

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <algorithm>
#include <memory>

namespace arrays {

// A kernel throws this for arguments that it leaves to its numpy version. That version then runs
// from the start, so a kernel may only have done work that is harmless to repeat. A throw takes
// microseconds, so where such arguments are common, a kernel returns null to the same effect.
struct Unsupported {};

inline void Require(bool condition) {
  if (!condition) throw Unsupported();
}

// Owns one reference to a Python object.
struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned Own(PyObject* object) {
  Require(object);
  return Owned(object);
}

template <class T> constexpr int kType = NPY_NOTYPE;
template <> constexpr int kType<float> = NPY_FLOAT32;
template <> constexpr int kType<double> = NPY_FLOAT64;
template <> constexpr int kType<npy_intp> = NPY_INTP;
template <> constexpr int kType<npy_uint8> = NPY_UINT8;
template <> constexpr int kType<bool> = NPY_BOOL;

inline PyArrayObject* AsArray(PyObject* object) { return reinterpret_cast<PyArrayObject*>(object); }

// Whether `object` is a plain array of at least one axis, whose values lie in order in memory.
inline bool IsPlain(PyObject* object) {
  return object && PyArray_CheckExact(object) && PyArray_NDIM(AsArray(object)) > 0 &&
         PyArray_ISCARRAY_RO(AsArray(object));
}

template <class T>
bool Holds(PyObject* object) {
  return IsPlain(object) && PyArray_TYPE(AsArray(object)) == kType<T>;
}

// A plain array, seen as rows of `width` values.
template <class T>
struct Table {
  T* data;
  int axes;
  const npy_intp* shape;
  npy_intp rows, width = 1;

  explicit Table(PyObject* object) {
    Require(Holds<T>(object));
    data = static_cast<T*>(PyArray_DATA(AsArray(object)));
    axes = PyArray_NDIM(AsArray(object));
    shape = PyArray_DIMS(AsArray(object));
    rows = shape[0];
    for (int axis = 1; axis < axes; ++axis) width *= shape[axis];
  }
  npy_intp size() const { return rows * width; }
  T* operator[](npy_intp row) const { return data + row * width; }

  template <class Other>
  bool HasRowsLike(const Table<Other>& other) const {
    return std::equal(shape + 1, shape + axes, other.shape + 1, other.shape + other.axes);
  }
  template <class Other>
  bool HasShapeOf(const Table<Other>& other) const {
    return rows == other.rows && HasRowsLike(other);
  }
};

// The same, for an array that a kernel writes to.
template <class T>
Table<T> Target(PyObject* object) {
  Require(IsPlain(object) && PyArray_ISWRITEABLE(AsArray(object)));
  return Table<T>(object);
}

// A new array with `rows` rows, each of which has `axes` axes of the lengths in `row`.
template <class T>
Owned New(npy_intp rows, const npy_intp* row, int axes) {
  npy_intp shape[8] = {rows};
  Require(axes < 8);
  std::copy_n(row, axes, shape + 1);
  return Own(PyArray_SimpleNew(axes + 1, shape, kType<T>));
}

template <class T, class Other>
Owned NewLike(const Table<Other>& other, npy_intp rows) {
  return New<T>(rows, other.shape + 1, other.axes - 1);
}

// The rows that a slice or an array of indices selects among `length` rows.
class Rows {
 public:
  Rows(PyObject* object, npy_intp length) {
    if (PySlice_Check(object)) {
      Py_ssize_t stop;
      Require(PySlice_GetIndicesEx(object, length, &start_, &stop, &step_, &size) == 0);
      return;
    }
    const Table<npy_intp> table(object);
    const auto is_inside = [length](npy_intp row) { return 0 <= row && row < length; };
    Require(table.axes == 1 && std::all_of(table.data, table.data + table.rows, is_inside));
    indices_ = table.data;
    size = table.rows;
  }
  npy_intp operator[](npy_intp i) const { return indices_ ? indices_[i] : start_ + i * step_; }
  bool IsOneBlock() const { return !indices_ && step_ == 1; }

  Py_ssize_t size;

 private:
  const npy_intp* indices_ = nullptr;
  Py_ssize_t start_, step_;
};

inline double Number(PyObject* object) {
  Require(PyFloat_Check(object));
  return PyFloat_AS_DOUBLE(object);
}

inline npy_intp Count(PyObject* object) {
  const npy_intp count = PyLong_Check(object) ? PyLong_AsSsize_t(object) : -1;
  Require(count >= 0);
  return count;
}

// Returns the value of `key` in a dict, or null.
inline PyObject* Item(PyObject* dict, PyObject* key) {
  Require(PyDict_CheckExact(dict));
  return PyDict_GetItem(dict, key);
}

// Calls work(key, value) for each item of a dict.
template <class Work>
void ForItems(PyObject* dict, Work work) {
  Require(PyDict_CheckExact(dict));
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) work(key, value);
}

}  // namespace arrays
