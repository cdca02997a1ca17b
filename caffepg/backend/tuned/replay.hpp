// Replays the steps that caffepg/recording/program.py has assembled.
#pragma once

#include "arrays.hpp"

#include <numpy/ufuncobject.h>

#include <array>
#include <cmath>
#include <cstring>
#include <tuple>
#include <vector>

#if PY_VERSION_HEX < 0x03090000
#define PyObject_Vectorcall _PyObject_Vectorcall
#endif

namespace replay {

using namespace arrays;

enum Kind {
  kCall,    // Sets a register to the result of calling the next one with the others.
  kIs,      // A guard: two registers hold the same object.
  kEquals,  // A guard: they hold equal values of one type.
  kLock,    // Calls a register when the replay ends.
  kLoad,    // A guard: copies an array to one with the same dtype, shape and strides.
  kStore,   // Copies an array or a number to an array.
  kLoop,    // Runs an inner loop over arrays at fixed addresses.
  kCopy,    // Sets a register to a new copy of a contiguous array.
  kTuple,   // Sets a register to a tuple of the others.
  kDict,    // Sets a register to a dict of the others, which are keys and values in turn.
};

// The loops that numpy does not offer as ufuncs. They have the signature of its own.

using Loop = void (*)(char**, const npy_intp*, const npy_intp*, void*);
using Types = std::tuple<bool, npy_uint8, npy_int32, npy_int64, float, double>;
constexpr int kTypes = std::tuple_size_v<Types>;
constexpr int kMostArrays = 4;

template <class T>
T& At(char* data, npy_intp i, npy_intp stride) {
  return *reinterpret_cast<T*>(data + i * stride);
}

template <class From, class To>
void Copy(char** data, const npy_intp* count, const npy_intp* strides, void*) {
  char *from = data[0], *to = data[1];
  const npy_intp n = *count, from_stride = strides[0], to_stride = strides[1];
  if (from_stride == sizeof(From) && to_stride == sizeof(To)) {
    std::copy_n(reinterpret_cast<From*>(from), n, reinterpret_cast<To*>(to));
  } else {
    for (npy_intp i = 0; i < n; ++i) At<To>(to, i, to_stride) = At<From>(from, i, from_stride);
  }
}

template <class T>
void Where(char** data, const npy_intp* count, const npy_intp* strides, void*) {
  for (npy_intp i = 0; i < *count; ++i) {
    const int chosen = 2 - At<bool>(data[0], i, strides[0]);
    At<T>(data[3], i, strides[3]) = At<T>(data[chosen], i, strides[chosen]);
  }
}

template <size_t... I>
Loop CopyFor(int index, std::index_sequence<I...>) {
  using std::tuple_element_t;
  return std::array<Loop, sizeof...(I)>{
      Copy<tuple_element_t<I / kTypes, Types>, tuple_element_t<I % kTypes, Types>>...}[index];
}

template <size_t... I>
Loop WhereFor(int index, std::index_sequence<I...>) {
  return std::array<Loop, kTypes>{Where<std::tuple_element_t<I, Types>>...}[index];
}

inline long Integer(PyObject* tuple, Py_ssize_t i) {
  return PyLong_AsLong(PyTuple_GET_ITEM(tuple, i));
}

// A program owns no objects, so that Python's collector sees all references. The tuple that it was
// compiled from keeps them alive.
class Program {
 public:
  // The source has the steps, the registers, the number of guards and the result's register.
  explicit Program(PyObject* source) : guards_(Integer(source, 2)), result_(Integer(source, 3)) {
    PyObject *steps = PyTuple_GET_ITEM(source, 0), *registers = PyTuple_GET_ITEM(source, 1);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(registers); ++i) {
      registers_.push_back(PyTuple_GET_ITEM(registers, i));
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(steps); ++i) Add(PyTuple_GET_ITEM(steps, i));
  }

  PyObject* Run(PyObject* arguments, PyObject* named) {
    if (is_running_) Py_RETURN_NOTIMPLEMENTED;  // Another thread is using the arrays.
    is_running_ = true;
    registers_[0] = arguments;
    registers_[1] = named;
    size_t done = 0;
    while (done < steps_.size() && Take(steps_[done])) ++done;
    PyObject* result = done == steps_.size() ? registers_[result_] : nullptr;
    if (done < guards_ && !(PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))) {
      PyErr_Clear();
      result = Py_NotImplemented;
    }
    Py_XINCREF(result);
    Release();
    is_running_ = false;
    return result;
  }

 private:
  struct Axis {
    npy_intp length, strides[kMostArrays];
  };
  struct Step {
    Kind kind;
    int first, count;  // These select its registers in `numbers_`, or its axes in `axes_`.
    Loop loop;
    void* loop_data;
    char* data[kMostArrays];
  };

  void Add(PyObject* given) {
    Step step = {Kind(Integer(given, 0))};
    if (step.kind != kLoop) {
      step.first = numbers_.size();
      step.count = PyTuple_GET_SIZE(given) - 1;
      for (int i = 1; i <= step.count; ++i) numbers_.push_back(Integer(given, i));
      operands_.resize(std::max<size_t>(operands_.size(), step.count + 1));
      return steps_.push_back(step);
    }
    PyObject *function = PyTuple_GET_ITEM(given, 1), *arrays = PyTuple_GET_ITEM(given, 3);
    PyObject* shape = PyTuple_GET_ITEM(given, 4);
    const int index = Integer(given, 2), operands = PyTuple_GET_SIZE(arrays);
    if (!PyUnicode_Check(function)) {
      const auto* ufunc = reinterpret_cast<PyUFuncObject*>(function);
      step.loop = reinterpret_cast<Loop>(ufunc->functions[index]);
      step.loop_data = ufunc->data ? ufunc->data[index] : nullptr;
      Require(step.loop);
    } else if (PyUnicode_CompareWithASCIIString(function, "copy") == 0) {
      step.loop = CopyFor(index, std::make_index_sequence<kTypes * kTypes>());
    } else {
      step.loop = WhereFor(index, std::make_index_sequence<kTypes>());
    }
    for (int i = 0; i < operands; ++i) {
      step.data[i] = PyArray_BYTES(AsArray(PyTuple_GET_ITEM(arrays, i)));
    }
    step.first = axes_.size();
    step.count = PyTuple_GET_SIZE(shape);
    for (int axis = 0; axis < step.count; ++axis) {
      axes_.push_back({Integer(shape, axis)});
      PyObject* strides = PyTuple_GET_ITEM(given, 5 + axis);
      for (int i = 0; i < operands; ++i) axes_.back().strides[i] = Integer(strides, i);
    }
    steps_.push_back(step);
  }

  bool Take(const Step& step) {
    if (step.kind == kLoop) {
      Iterate(step, &axes_[step.first], step.count, step.data);
      return true;
    }
    const int* numbers = &numbers_[step.first];
    PyObject*& one = registers_[numbers[0]];
    if (step.kind == kLock) {
      releases_.push_back(one);
      return true;
    }
    const int count = step.count - 1;
    for (int i = 0; i < count; ++i) operands_[i] = registers_[numbers[i + 1]];
    PyObject* other = operands_[0];
    switch (step.kind) {
      case kCall:
        return Set(one, PyObject_Vectorcall(other, &operands_[1], count - 1, nullptr));
      case kCopy:
        return Set(one, PyArray_NewLikeArray(AsArray(other), NPY_CORDER, nullptr, 0)) &&
               Assign(other, AsArray(one));
      case kTuple:
        if (!Set(one, PyTuple_New(count))) return false;
        for (int i = 0; i < count; ++i) {
          Py_INCREF(operands_[i]);
          PyTuple_SET_ITEM(one, i, operands_[i]);
        }
        return true;
      case kDict:
        if (!Set(one, PyDict_New())) return false;
        for (int i = 0; i < count; i += 2) {
          if (PyDict_SetItem(one, operands_[i], operands_[i + 1]) < 0) return false;
        }
        return true;
      case kIs:
        return one == other;
      case kEquals:
        return one == other || AreEqual(one, other);
      case kLoad:
        return HasLayoutOf(AsArray(one), AsArray(other), true) && Assign(one, AsArray(other));
      default:
        return Assign(one, AsArray(other));
    }
  }

  bool Set(PyObject*& target, PyObject* result) {
    if (result) results_.push_back(result);
    return (target = result);
  }

  static void Iterate(const Step& step, const Axis* axis, int axes, char* const* start) {
    char* data[kMostArrays];
    std::copy_n(start, kMostArrays, data);
    if (axes == 1) {
      if (axis->length) step.loop(data, &axis->length, axis->strides, step.loop_data);
      return;
    }
    for (npy_intp at = 0; at < axis->length; ++at) {
      Iterate(step, axis + 1, axes - 1, data);
      for (int i = 0; i < kMostArrays; ++i) data[i] += axis->strides[i];
    }
  }

  static bool AreEqual(PyObject* one, PyObject* other) {
    if (Py_TYPE(one) != Py_TYPE(other)) return false;
    if (PyObject_RichCompareBool(one, other, Py_EQ) != 1) return false;
    if (!PyFloat_Check(one) && !PyArray_IsScalar(one, Floating)) return true;
    return std::signbit(PyFloat_AsDouble(one)) == std::signbit(PyFloat_AsDouble(other));
  }

  static bool HasLayoutOf(PyArrayObject* one, PyArrayObject* other, bool has_strides) {
    const int axes = PyArray_NDIM(other);
    const auto are_equal = [axes](npy_intp* a, npy_intp* b) { return std::equal(a, a + axes, b); };
    return PyArray_NDIM(one) == axes && are_equal(PyArray_DIMS(one), PyArray_DIMS(other)) &&
           (PyArray_DESCR(one) == PyArray_DESCR(other) ||
            PyArray_EquivTypes(PyArray_DESCR(one), PyArray_DESCR(other))) &&
           (!has_strides || are_equal(PyArray_STRIDES(one), PyArray_STRIDES(other)));
  }

  static bool Assign(PyObject* value, PyArrayObject* to) {
    if (!PyArray_Check(value) && PyArray_NDIM(to) == 0) {
      return PyArray_SETITEM(to, PyArray_BYTES(to), value) == 0;
    }
    PyArrayObject* from = AsArray(value);
    if (!PyArray_Check(value) || !HasLayoutOf(from, to, false)) {
      PyErr_SetString(PyExc_RuntimeError,
                      "a call in a function with caffepg.jit gives another shape or dtype than "
                      "when it was recorded; move that call out of the function");
      return false;
    }
    if (PyArray_DATA(from) == PyArray_DATA(to)) return true;  // It is a view of an operand.
    if (!PyArray_IS_C_CONTIGUOUS(from) || !PyArray_IS_C_CONTIGUOUS(to)) {
      return PyArray_CopyInto(to, from) == 0;
    }
    std::memcpy(PyArray_DATA(to), PyArray_DATA(from), PyArray_NBYTES(to));
    return true;
  }

  void Release() {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    for (; !releases_.empty(); releases_.pop_back()) {
      Py_XDECREF(PyObject_Vectorcall(releases_.back(), nullptr, 0, nullptr));
    }
    for (; !results_.empty(); results_.pop_back()) Py_DECREF(results_.back());
    PyErr_Restore(type, error, traceback);
  }

  const size_t guards_, result_;
  std::vector<Step> steps_;
  std::vector<Axis> axes_;
  std::vector<int> numbers_;
  std::vector<PyObject*> registers_, operands_, results_, releases_;
  bool is_running_ = false;
};

inline Program* ProgramIn(PyObject* capsule) {
  return static_cast<Program*>(PyCapsule_GetPointer(capsule, nullptr));
}

// `own` has the program and its source.
inline PyObject* Run(PyObject* own, PyObject* const* given, Py_ssize_t) {
  return ProgramIn(PyTuple_GET_ITEM(own, 0))->Run(given[0], given[1]);
}

// Returns the function that replays a source.
inline PyObject* Compile(PyObject* source) {
  static PyMethodDef run = {"replay", reinterpret_cast<PyCFunction>(Run), METH_FASTCALL, nullptr};
  try {
    const auto destroy = [](PyObject* capsule) { delete ProgramIn(capsule); };
    const Owned capsule = Own(PyCapsule_New(new Program(source), nullptr, destroy));
    return PyCFunction_New(&run, Own(PyTuple_Pack(2, capsule.get(), source)).get());
  } catch (Unsupported) {
    return PyErr_Format(PyExc_ImportError, "this numpy does not show the loops of its ufuncs");
  }
}

}  // namespace replay
