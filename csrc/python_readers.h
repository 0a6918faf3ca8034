// SPDX-License-Identifier: Apache-2.0
// The contract's values, from Python objects. Part of python_module.cpp.
#pragma once

#include <Python.h>

#include <algorithm>
#include <charconv>

#include "decimal_parser.h"

namespace exact_draw {
namespace {

// Readers accept only the exact built-in types, so no Python code runs while they
// hold borrowed references. What they do not accept is left to `decimal`.

// Empty, which no parser accepts, for anything but a valid str.
std::string_view read_text(PyObject* object) {
  if (!PyUnicode_CheckExact(object)) return {};
  Py_ssize_t size;
  if (const char* text = PyUnicode_AsUTF8AndSize(object, &size))
    return {text, size_t(size)};
  PyErr_Clear();
  return {};
}

template <class Parse>
std::optional<Operand> read_number(PyObject* object, Parse parse) {
  if (PyUnicode_CheckExact(object)) return parse(read_text(object));
  char text[kMaxDecimalLength];
  std::to_chars_result written;
  if (PyFloat_CheckExact(object)) {
    // The shortest digits that round-trip, as `repr` gives, and several times faster.
    written = std::to_chars(text, std::end(text), PyFloat_AsDouble(object),
                            std::chars_format::scientific);
  } else if (PyLong_CheckExact(object)) {
    int overflow;
    written = std::to_chars(text, std::end(text),
                            PyLong_AsLongLongAndOverflow(object, &overflow));
    if (overflow) return {};
  } else {
    return {};
  }
  return parse({text, size_t(written.ptr - text)});
}

// From (temperature, top_p, top_k, min_p).
std::optional<Rule> read_rule(PyObject* tuple) {
  if (!PyTuple_CheckExact(tuple) || PyTuple_Size(tuple) != 4) return {};
  Rule rule{};
  const auto read = [&](int index, Operand& target) {
    const auto operand = read_number(PyTuple_GetItem(tuple, index), parse_decimal);
    if (operand) target = *operand;
    return operand.has_value();
  };
  if (!read(0, rule.temperature)) return {};
  if (rule.temperature.negative || rule.temperature.high == 0) return {};
  rule.has_top_p = PyTuple_GetItem(tuple, 1) != Py_None;
  rule.has_min_p = PyTuple_GetItem(tuple, 3) != Py_None;
  if (rule.has_top_p && !read(1, rule.top_p)) return {};
  if (rule.has_min_p && !read(3, rule.min_p)) return {};
  if (PyObject* top_k = PyTuple_GetItem(tuple, 2); top_k != Py_None) {
    if (!PyLong_CheckExact(top_k)) return {};
    int overflow;  // gives -1: beyond 64 bits, either sign means no top_k
    const long long k = PyLong_AsLongLongAndOverflow(top_k, &overflow);
    rule.top_k = int32_t(std::clamp<long long>(k, 0, kMaxEntries));
  }
  return rule;
}

}  // namespace
}  // namespace exact_draw
