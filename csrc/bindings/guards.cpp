// The check of a fused block's guards, which runs before each of its calls.
#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>
#include <string_view>

#include "bindings/module.h"

namespace attn8 {
namespace {

// Numbers, text and tuples by their values, and all else by identity. It runs no Python code.
bool is_same(PyObject* now, PyObject* before) {
  if (now == before) return true;
  if (Py_TYPE(now) != Py_TYPE(before)) return false;
  if (PyFloat_CheckExact(now)) {
    return std::bit_cast<uint64_t>(PyFloat_AsDouble(now)) ==
           std::bit_cast<uint64_t>(PyFloat_AsDouble(before));
  }
  if (PyLong_CheckExact(now) || PyUnicode_CheckExact(now) || PyBytes_CheckExact(now)) {
    return PyObject_RichCompareBool(now, before, Py_EQ) == 1;
  }
  // An instance with a dict may hold more than its items.
  if (!PyTuple_Check(now) || PyType_GetFlags(Py_TYPE(now)) & Py_TPFLAGS_HEAPTYPE) return false;
  const Py_ssize_t size = PyTuple_Size(now);
  if (size != PyTuple_Size(before)) return false;
  for (Py_ssize_t i = 0; i < size; ++i) {
    if (!is_same(PyTuple_GetItem(now, i), PyTuple_GetItem(before, i))) return false;
  }
  return true;
}

// How a value was read of its subject, and the name by which Python says so.
enum class How { kKey, kAttribute, kLength, kType, kDict, kCall };
constexpr std::array<std::string_view, 6> kNames = {"key",  "attribute", "length",
                                                    "type", "dict",      "call"};

// It owns none of the objects, so the caller must keep its list of them unchanged.
class Reads {
 public:
  // Each is how, the subject, its key or name or arguments, and the value. An absent key, and a
  // read that raises, give `missing`.
  Reads(const nb::list& given, nb::handle missing) : missing_(missing.ptr()) {
    for (const nb::handle item : given) {
      const auto own = nb::cast<nb::tuple>(item);
      const auto name = std::ranges::find(kNames, nb::cast<std::string>(own[0]));
      if (name == kNames.end()) throw std::invalid_argument("there is no such read");
      reads_.push_back({How(name - kNames.begin()), own[1].ptr(), own[2].ptr(), own[3].ptr()});
    }
  }

  // The weights have evicted these objects since the last call, so their misses must overlap.
  bool are_unchanged() const {
    const size_t count = reads_.size();
    for (size_t i = 0; i < count; ++i) {
      if (i + 2 * kAhead < count) {
        __builtin_prefetch(reads_[i + 2 * kAhead].subject);
        __builtin_prefetch(reads_[i + 2 * kAhead].key);
      }
      if (i + kAhead < count && reads_[i + kAhead].subject != reads_[i + kAhead - 1].subject)
        prefetch_within(reads_[i + kAhead]);
      if (!is_unchanged(reads_[i])) return false;
    }
    return true;
  }

 private:
  static constexpr size_t kAhead = 24;

  struct Read {
    How how;
    PyObject *subject, *key, *value;
  };

  static void prefetch_within(const Read& read) {
    if (read.how == How::kDict) __builtin_prefetch(read.value);
    if (read.how != How::kKey) return;
    // Where CPython's dicts point to their keys and values. A wrong hint is harmless.
    constexpr int kKeysWord = 4, kTableBytes = 384, kLineBytes = 64;
    for (const int word : {kKeysWord, kKeysWord + 1}) {
      const uintptr_t table = reinterpret_cast<const uintptr_t*>(read.subject)[word];
      for (int at = 0; table && at < kTableBytes; at += kLineBytes)
        __builtin_prefetch(reinterpret_cast<const void*>(table + at));
    }
  }

  bool is_unchanged(const Read& read) const {
    const auto gives = [&](PyObject* found) {
      if (found) return is_same(found, read.value);
      if (PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
        PyErr_Clear();
      }
      return read.value == missing_;
    };
    const auto gives_new = [&](PyObject* found) { return gives(nb::steal(found).ptr()); };
    switch (read.how) {
      case How::kKey: return gives(PyDict_GetItemWithError(read.subject, read.key));
      case How::kAttribute: return gives_new(PyObject_GetAttr(read.subject, read.key));
      case How::kLength: return PyDict_Size(read.subject) == PyLong_AsSsize_t(read.value);
      case How::kType: return reinterpret_cast<PyObject*>(Py_TYPE(read.subject)) == read.value;
      case How::kDict: return gives_new(PyObject_GenericGetDict(read.subject, nullptr));
      default: return gives_new(PyObject_CallObject(read.subject, read.key));
    }
  }

  std::vector<Read> reads_;
  PyObject* missing_;
};

}  // namespace

void bind_guards(nb::module_& module) {
  nb::class_<Reads>(module, "Reads")
      .def(nb::init<const nb::list&, nb::handle>(), "reads"_a, "missing"_a)
      .def("are_unchanged", &Reads::are_unchanged);
  module.def("is_same", [](nb::handle a, nb::handle b) { return is_same(a.ptr(), b.ptr()); });
}

}  // namespace attn8
