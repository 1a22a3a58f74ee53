// libtorch's functorch headers include this library, which libtorch does not ship. Only inline functions that
// the bridge never calls use it, so declarations are enough.
#pragma once

#include <string>

namespace nlohmann {

struct json {
  template <class Value>
  json(const Value&);
  static json parse(const std::string&);
  std::string dump() const;
  template <class Value>
  Value get() const;
};

}  // namespace nlohmann
